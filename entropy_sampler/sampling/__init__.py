"""The method, in pure NumPy. It knows nothing of libllama."""
