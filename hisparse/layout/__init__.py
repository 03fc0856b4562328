"""From a model config to a layout: which caches each layer has, and where their bytes lie."""
