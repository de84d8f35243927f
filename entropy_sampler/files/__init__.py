"""Parsing users' files, and writing files atomically."""
