"""The generation APIs. Each has a parser into `CompletionRequest`, and a `Formatter`."""
