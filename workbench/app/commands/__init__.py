"""The commands: argument parsing, followed by calls of the public API.

Modules that import torch are imported inside the commands, so that `--help` stays fast.
"""
