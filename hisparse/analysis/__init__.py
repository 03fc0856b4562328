"""Planning, trace replay and the demo."""
