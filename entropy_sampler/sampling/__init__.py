"""The samplers and the look-ahead search, in pure NumPy. Nothing here calls libllama."""
