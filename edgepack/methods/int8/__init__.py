"""Fit weights and activations in 8-bit integers to calibration inputs."""
