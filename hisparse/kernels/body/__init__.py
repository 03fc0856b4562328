"""The kernels of the rest of a model: products, experts and residual streams."""
