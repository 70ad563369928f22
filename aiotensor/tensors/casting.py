"""The `dtype` option."""

import torch

from aiotensor.format import dtypes
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.tensors import ops


class DtypeRule:
    def __init__(self, option: object) -> None:
        self._choose = option if callable(option) and not isinstance(option, type) else None
        self._dtype = None if option is None or self._choose else _name_of(option)
        if self._dtype and self._dtype not in dtypes.CASTABLE:
            raise ValueError(f"dtype must be one of {sorted(dtypes.CASTABLE)}, not {self._dtype}")

    def dtype_for(self, name: str, stored: TensorEntry | TensorInfo) -> str:
        if not self._choose:
            return self._dtype if self._dtype and stored.dtype in dtypes.CASTABLE else stored.dtype
        info = stored if isinstance(stored, TensorInfo) else TensorInfo.of(stored)
        choice = self._choose(name, info)
        dtype = stored.dtype if choice is None else _name_of(choice)
        if not can_cast(stored.dtype, dtype):
            raise ValueError(f"torch cannot cast {name!r} from {stored.dtype} to {dtype}")
        return dtype


def can_cast(stored: str, dtype: str) -> bool:
    if stored == dtype:
        return True
    one = torch.zeros(dtypes.ITEMSIZE[stored], dtype=torch.uint8, device="cpu")
    try:
        one.view(ops.torch_dtype(stored)).to(ops.torch_dtype(dtype))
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
