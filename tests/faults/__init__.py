"""Faults that other KV offload systems have had. No oracle here is an offloaded run."""
