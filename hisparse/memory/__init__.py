"""Memory from the system: pinned pools, GPU allocations and their limits."""
