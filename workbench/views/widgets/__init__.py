"""The Jupyter widgets, which need a live kernel. They connect controls to the views."""
