"""Reads model folders: safetensors shards and the tokenizer. It knows no model."""
