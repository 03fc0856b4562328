"""What vLLM knows the connector and its model by."""

CONNECTOR = "HisparseOffloadConnector"
ARCHITECTURE = "DeepseekV4ForCausalLM"
