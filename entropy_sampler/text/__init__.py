"""Text going in (files, chat templates) and coming out (streams, words)."""
