"""Provide the errors, files, progress and text that any package may use."""
