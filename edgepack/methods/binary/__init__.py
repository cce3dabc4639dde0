"""Make binary (XNOR) networks, and prune their filters."""
