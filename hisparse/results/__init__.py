"""The results that benchmarks write and the planner reads."""
