"""Figures, tables and widgets. Scores and statistics are computed in the packages below this one.

The explorer has four layers: `sources` provides predictions under a decision, `analysis` builds
its views from them, `drawing` lays out the diagrams, and `widgets` adds the controls. `tables`
renders tables in every text format, and `export` writes figures to files with matplotlib.

The top-level modules are the entry points for notebooks, and the shared `base`, `colors`, `markup`
and `theme`.
"""
