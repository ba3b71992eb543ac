"""Readers and writers of predictions files, and temporary storage for their contents."""
