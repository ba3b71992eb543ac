"""The grid of models and methods behind the papers' tables."""
