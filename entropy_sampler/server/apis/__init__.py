"""One module for each HTTP API that generates text: its request parser and its response formatter."""
