"""Fills a `torch.nn.Module` from a checkpoint, and compares a module with one.

    slots      finds a module's tensors, under the names of its state dict
    matching   pairs those tensors with the checkpoint's, and reports what does not fit
    filling    the read request of `load_into`
    comparing  the read request of `verify(module=...)`
    dtensor    finds the shard of a `DTensor` that this rank holds
    meta_init  builds modules with parameters on the meta device, for `empty_weights`
    burn       the options that `to_burn` and `from_burn` return

The package is private. It may import `tensors` and the layers below that. Every module in it
imports torch, so `api` imports them inside functions, and this file imports nothing.
"""
