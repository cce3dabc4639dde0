"""Choosing what each layer becomes, under a budget."""
