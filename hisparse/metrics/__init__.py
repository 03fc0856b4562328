"""What an engine counts, its form for Prometheus, and the dashboard."""
