"""Writing a dataset in a supported format."""
