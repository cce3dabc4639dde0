"""Read the user's examples from folders, arrays, datasets and label files."""
