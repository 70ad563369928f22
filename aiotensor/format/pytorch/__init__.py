"""What `torch.save` writes, in the zip layout and the legacy one. Read-only."""
