"""An OpenAI-compatible HTTP server round one engine."""
