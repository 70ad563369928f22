"""pipeline/load."""
