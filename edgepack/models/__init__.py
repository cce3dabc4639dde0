"""Open models from their sources, prepare their inputs, and store them as .epk files."""
