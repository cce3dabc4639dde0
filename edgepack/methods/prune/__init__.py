"""Prune the channels of float networks, by the error that each leaves once others stand in for it."""
