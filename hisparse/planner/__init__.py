"""The planner: from a trace and measured costs to whether offload pays."""
