"""Moves bytes: within a worker, and from one worker to another over NIXL. It knows no model or engine."""
