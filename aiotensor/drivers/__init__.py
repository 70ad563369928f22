"""URLs to bytes and back, one module per store. Private; knows nothing of tensors."""
