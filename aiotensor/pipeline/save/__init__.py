"""pipeline/save."""
