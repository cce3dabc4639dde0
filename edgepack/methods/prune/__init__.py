"""Channel pruning of float networks, by the error that each channel leaves once others stand in for it."""
