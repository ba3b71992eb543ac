"""Prediction sources: runs and stored predictions behind one interface."""
