"""The training loop, its callbacks and its optimizers, independent of any model or dataset."""
