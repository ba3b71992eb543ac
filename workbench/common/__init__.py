"""Utilities that all subpackages use: errors, settings, files, devices and array arithmetic."""
