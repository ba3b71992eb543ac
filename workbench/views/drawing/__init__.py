"""Diagrams of scene graphs, image overlays and causal graphs, built from plain shapes."""
