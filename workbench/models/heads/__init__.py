"""Relation heads, which map object and union features to predicate logits in `PlainModel`."""
