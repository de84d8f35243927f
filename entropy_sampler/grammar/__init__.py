"""Grammars and JSON schemas: reading them, and masking tokens by them."""
