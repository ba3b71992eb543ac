"""The generated `demo` dataset."""
