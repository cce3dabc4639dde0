"""Define the small files that users keep: run records, bundles and the project file."""
