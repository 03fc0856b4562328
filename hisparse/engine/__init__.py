"""The embedded engine: one model on one GPU, or on the CPU."""
