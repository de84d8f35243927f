"""Turning a prompt into tokens."""
