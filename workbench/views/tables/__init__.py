"""Tables: the renderers of every text format, and the formatting of grid results."""
