"""Choose what each layer becomes, under a budget."""
