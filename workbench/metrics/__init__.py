"""Evaluation of predicted scene graphs. To add a metric, start at `base.py`."""
