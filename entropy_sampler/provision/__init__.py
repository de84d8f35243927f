"""Finding, downloading and building libllama and models."""
