"""What `hisparse bench vllm` runs inside vLLM, with or without the connector. No server loads it."""
