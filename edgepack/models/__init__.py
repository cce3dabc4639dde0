"""Models: their sources, their inputs, the zoo, and the .epk file."""
