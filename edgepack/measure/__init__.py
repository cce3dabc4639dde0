"""The latency model, its calibration, and the tuner."""
