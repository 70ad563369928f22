"""tensorizer's `.tensors`, data versions 1 to 5. Read-only."""
