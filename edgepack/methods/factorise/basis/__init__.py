"""Learned filter bases (Li et al., 2019)."""
