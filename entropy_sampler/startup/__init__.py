"""What happens once, before any text: opening a model, and sizing and timing an engine for it."""
