"""What vLLM knows the connector and its model by, and the release that it was written for."""

CONNECTOR = "HisparseOffloadConnector"
ARCHITECTURE = "DeepseekV4ForCausalLM"
VISION_ARCHITECTURE = "DeepseekV4ForConditionalGeneration"
TESTED_VERSION = "0.35.0"
