"""Store and compute layers in half precision."""
