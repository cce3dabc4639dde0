"""Train models, and score them."""
