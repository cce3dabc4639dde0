"""These methods replace a layer with a product of smaller ones."""
