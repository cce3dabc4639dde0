"""Define what every method is given and gives back: its options, its context and its plan."""
