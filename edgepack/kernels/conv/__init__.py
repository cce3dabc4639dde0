"""Direct, binary and frequency-domain convolutions."""
