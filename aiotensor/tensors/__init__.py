"""Moves bytes into and out of torch tensors, on any device.

The pipeline below this package handles only bytes. This package tells the pipeline which bytes a
load needs and turns them into tensors, and it supplies the bytes of a save.

Loading:
    request       lists the tensors of one call, and applies the options to them
    materialize   copies verified bytes into tensors
    mapped        builds tensors over a memory-mapped file instead
    casting       the `dtype` option

Saving:
    select_state  applies `select`, `rename` and `transform` to the caller's state
    source        turns the state into a tree of entries, and supplies their bytes
    gather        copies a byte range of a strided or device tensor into a staging buffer
    snapshot      the pinned copies that `start_save` takes of GPU tensors

Both:
    options       the options that shape tensors, and the caller's CUDA context
    devices       allocation on a device, and the ordering of copies to and from it
    allocation    `torch.empty` and `clone` for the dtypes that torch cannot fill
    cuda          the calls to `torch.cuda`
    frameworks    conversion to and from NumPy and Paddle
    ops           small operations on the memory of a tensor
    openmp        keeps a copy on the thread that makes it

The package may import `pipeline`, `cache`, `drivers`, `format` and `core`. This file and `options`
must not import torch, because `import aiotensor` loads them. Importing any other module here
imports torch, which is slow, so the async calls do that in a worker.
"""
