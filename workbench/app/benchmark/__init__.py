"""`workbench bench`."""
