"""Hyper-parameter searches on validation data."""
