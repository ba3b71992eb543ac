"""Inference: `Predictor` runs a model once, and `Evidence` holds the logits of every branch."""
