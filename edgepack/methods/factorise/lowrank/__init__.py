"""Low-rank factorisation with whole-network rank selection (ENC), and its data-aware extension."""
