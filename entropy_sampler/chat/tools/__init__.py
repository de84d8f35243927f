"""Tool calls: each model family's format, and one parser for them all."""
