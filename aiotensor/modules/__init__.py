"""Fills a `torch.nn.Module` from a checkpoint, and compares a module with one.

    slots         finds a module's submodules and tensors, under the names of its state dict
    stored        presents a checkpoint as that module's state dict
    wrappers      translates names between a compiled or parallel model and its plain twin
    hooks         knows which code a module runs when it loads
    delegation    hands a submodule's values to that code, where streaming would differ from it
    matching      pairs the other tensors with the checkpoint's
    mismatches    explains what does not fit, and finds the option that would
    request       what the next two have in common
    filling       the read request of `load_into`
    comparing     the read request of `verify(module=...)`
    replacing     makes real tensors for those on the meta device
    snapshot      undoes a submodule's own code, for an atomic load that fails
    ties          notices different stored values for tied tensors
    dtensor       finds the shard of a `DTensor` that this rank holds
    fsdp          finds the sharded parameters of a module that FSDP2 has unsharded
    bitsandbytes  loads the scales of that library's 4-bit layers
    meta_init     builds modules with parameters on the meta device, for `empty_weights`
    burn          the options that `to_burn` and `from_burn` return

The package is private. It may import `tensors` and the layers below that. Every module in it
imports torch, so `api` imports them inside functions, and this file imports nothing.
"""
