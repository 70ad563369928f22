"""What aiotensor knows of `torch.nn.Module`. Private, and imported only where torch may be."""
