"""Allocates and clones tensors of any dtype, whatever mode torch is in.

Under `torch.use_deterministic_algorithms`, torch fills each tensor that it allocates, and raises
for a dtype that it cannot fill, such as float4. Such a tensor is allocated as integers instead.
"""

import torch

from aiotensor.format import dtypes

_FILLABLE = frozenset(getattr(torch, name, None) for name in dtypes.CASTABLE) | {torch.complex128}
_INTEGER_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _fillable(dtype: torch.dtype) -> torch.dtype:
    """Return a dtype of the same width that every device can fill."""
    return dtype if dtype in _FILLABLE else _INTEGER_BY_ITEMSIZE[dtype.itemsize]


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """Like `torch.empty`."""
    tensor = torch.empty(shape, dtype=_fillable(dtype), device=device)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def clone(tensor: torch.Tensor, *, contiguous: bool = False) -> torch.Tensor:
    """Like `tensor.detach().clone()`. With `contiguous`, the copy is in row-major order."""
    tensor = tensor.detach()
    layout = torch.contiguous_format if contiguous else torch.preserve_format
    if tensor.is_complex() or tensor.dtype in _FILLABLE:  # a conjugate has no view as integers
        return tensor.clone(memory_format=layout)
    return tensor.view(_fillable(tensor.dtype)).clone(memory_format=layout).view(tensor.dtype)
