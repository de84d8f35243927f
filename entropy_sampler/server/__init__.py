"""The HTTP server: the OpenAI and llama-server APIs over one engine, and the playground."""
