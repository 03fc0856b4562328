"""Plans a node that runs `vllm serve`, with our connector and without."""
