"""Fit weights to calibration data, with no training."""
