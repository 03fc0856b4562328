"""Stock vLLM against vLLM with the connector."""
