"""Image files: decoding, color conversion, lookup and sizes."""
