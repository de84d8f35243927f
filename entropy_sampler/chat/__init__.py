"""Chat templates, reasoning and tool calls."""
