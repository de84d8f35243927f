"""Getting a libllama and a model."""
