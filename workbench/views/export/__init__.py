"""Figure files. Only this package uses matplotlib, because plotly exports need a browser."""
