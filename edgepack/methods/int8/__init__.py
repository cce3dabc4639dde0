"""Weights and activations in 8-bit integers, fitted to calibration inputs."""
