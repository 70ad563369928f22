"""The `dtype` option: chooses the dtype that each tensor is cast to."""

import torch

from aiotensor.core.warnings import warn
from aiotensor.format import dtypes, torchao
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.tensors import ops

# The endings of the names that bitsandbytes puts beside a 4-bit or an 8-bit weight.
_BITSANDBYTES_MARKS = (".bitsandbytes__nf4", ".bitsandbytes__fp4", ".SCB")


class DtypeRule:
    """The validated form of a `dtype` option.

    None keeps every dtype. A single dtype applies only to the floating-point tensors whose dtype
    is in `dtypes.CASTABLE`, and never to the scales of a quantized weight. A function of (name,
    info) chooses for each tensor: it may return any dtype that torch can cast to, or None to keep
    the stored dtype.
    """

    def __init__(self, option: object) -> None:
        # A class such as `float` is callable too, but was meant as a dtype.
        self._choose = option if callable(option) and not isinstance(option, type) else None
        self._dtype = None if option is None or self._choose else _name_of(option)
        if self._dtype and self._dtype not in dtypes.CASTABLE:
            raise ValueError(f"dtype must be one of {sorted(dtypes.CASTABLE)}, not {self._dtype}")

    def dtype_for(self, name: str, stored: TensorEntry | TensorInfo) -> str:
        """Return the name of the dtype that the tensor `name` should have."""
        if self._dtype and name.endswith(_BITSANDBYTES_MARKS):
            warn(
                "dtype also casts the scales and packed weights of bitsandbytes layers, which can "
                "change or destroy their values; leave dtype out"
            )
        if not self._choose:
            is_cast = stored.dtype in dtypes.CASTABLE and not torchao.part_of(stored)
            return self._dtype if self._dtype and is_cast else stored.dtype
        info = stored if isinstance(stored, TensorInfo) else TensorInfo.of(stored)
        choice = self._choose(name, info)
        dtype = stored.dtype if choice is None else _name_of(choice)
        if not can_cast(stored.dtype, dtype):
            raise ValueError(f"torch cannot cast {name!r} from {stored.dtype} to {dtype}")
        return dtype


def can_cast(from_dtype: str, to_dtype: str) -> bool:
    """Return whether torch can cast between two dtypes, by trying it on one element."""
    if from_dtype == to_dtype:
        return True
    element = torch.zeros(dtypes.ITEMSIZE[from_dtype], dtype=torch.uint8, device="cpu")
    try:
        element.view(ops.torch_dtype(from_dtype)).to(ops.torch_dtype(to_dtype))
    except RuntimeError:
        return False
    return True


def _name_of(dtype: object) -> str:
    if isinstance(dtype, torch.dtype):
        return ops.dtype_name(dtype)
    if not isinstance(dtype, str):
        raise TypeError(f"a dtype must be a torch.dtype or a name like 'float16', not {dtype!r}")
    if dtype not in dtypes.ITEMSIZE:
        raise ValueError(f"unknown dtype {dtype!r}")
    return dtype
