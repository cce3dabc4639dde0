"""Kernels for the operators that are not convolutions."""
