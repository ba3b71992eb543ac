"""The files of a run directory, and the construction of a model from them."""
