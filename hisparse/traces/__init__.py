"""Recorded selections: their format, their sources and their replay."""
