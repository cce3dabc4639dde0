"""Errors, files, progress and text: what any package may use."""
