"""Datasets of scene graphs: the core types, and the readers and writers of each file format."""
