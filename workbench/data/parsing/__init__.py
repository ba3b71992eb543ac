"""Parsers of CSV and JSON values, shared by the readers."""
