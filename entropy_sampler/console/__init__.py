"""The terminal front end: streamed output, traces and the interactive chat."""
