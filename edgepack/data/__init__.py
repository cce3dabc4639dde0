"""Readers of the user's examples: folders, arrays, datasets and label files."""
