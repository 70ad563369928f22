"""Makes the real tensors that take the place of a module's tensors on the meta device.

`load_state_dict` copies into a meta tensor, which does nothing. So a delegated submodule first gets
blank tensors for its code to copy into, and those that the code leaves blank are taken out again.
"""

from typing import Any

import torch
from torch import nn

from aiotensor.format import dtypes
from aiotensor.modules import dtensor
from aiotensor.tensors import allocation, ops


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as a contiguous tensor that keeps no larger storage alive."""
    if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return allocation.clone(tensor, contiguous=True)


def wrap_like(old: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Wrap `local` so that it can replace `old` in a module.

    The result is a `DTensor` or a parameter if `old` is. Unless `old` is a `DTensor`, its Python
    attributes and its parameter subclass carry over too.
    """
    new = dtensor.distribute_like(old, local)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
        if not dtensor.is_dtensor(old):
            new.__class__ = type(old)
    if not dtensor.is_dtensor(old):
        vars(new).update(vars(old))
    return new


def adopt(old: torch.Tensor, value: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Make `value` the replacement of `old`, if one of the two is not a plain tensor."""
    value = value.to(device)
    if not isinstance(old, nn.Parameter):
        return value
    is_frozen = value.is_quantized or type(value) is not torch.Tensor
    return nn.Parameter(value, old.requires_grad and not is_frozen)


def lazy_like(old: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a lazy parameter or buffer that will be materialized on `device`."""
    new: torch.Tensor = type(old)(old.requires_grad, device=device, dtype=dtype)
    return new


def blank_like(old: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return a CPU tensor for this rank's shard of `old`: of NaN if the dtype has it, else zero."""
    blank = ops.empty_on_host(tuple(dtensor.local_tensor(old).shape), ops.torch_dtype(dtype))
    if dtype in dtypes.CASTABLE:
        return blank.fill_(torch.nan)
    ops.as_bits(blank).zero_()
    return blank


def is_still_blank(tensor: torch.Tensor, is_reported_as_loaded: bool) -> bool:
    """Return whether the module's code has left a blank tensor without values."""
    if nn.parameter.is_lazy(tensor):
        return True
    local = dtensor.local_tensor(tensor).detach()
    if local.numel() and ops.dtype_name(local.dtype) in dtypes.CASTABLE:
        return bool(local.isnan().all())
    return not (is_reported_as_loaded or ops.as_bits(local).any())  # zero may be what was loaded
