"""Training of relation models, from settings and data to a run directory."""
