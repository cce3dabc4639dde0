"""Recovery wins back what compression lost, from few examples and without labels."""
