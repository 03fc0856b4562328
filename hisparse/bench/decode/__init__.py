"""The decode benchmark: the whole model, resident and offloaded, within one GPU budget."""
