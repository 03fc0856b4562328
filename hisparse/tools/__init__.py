"""The demo and the doctor."""
