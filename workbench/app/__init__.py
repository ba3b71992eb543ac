"""The command-line interface, and the notebook and benchmark jobs that it starts."""
