"""Continuous batching: one generation loop for any number of concurrent requests."""
