"""String helpers that need no model and no file."""
