"""A live page over the metrics of one or more workers."""
