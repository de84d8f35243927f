"""Writing in a terminal: showing a text as it comes, and the chat."""
