"""The HTTP server: OpenAI's and llama.cpp's routes over one engine."""
