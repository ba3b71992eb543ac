"""Sentence-to-graph retrieval: finds an image by matching a caption to its predicted graph."""
