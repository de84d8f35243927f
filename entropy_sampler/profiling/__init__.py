"""Finds the words, names and phrases that a model over-uses."""
