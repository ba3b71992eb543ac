"""Builders, stubs and assertions that several test modules share."""
