"""The `framework` option: other libraries' tensors to and from torch's, sharing their memory."""

import sys
from typing import Any

import numpy
import torch
from torch.utils import dlpack

from aiotensor.format import dtypes
from aiotensor.tensors import ops

_PADDLE_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")  # pass as bytes: older torch's DLPack lacks them
_NOT_IN_PADDLE = frozenset(dtypes.ITEMSIZE) - {
    *("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"),
    *_PADDLE_FLOAT8,
    *dtypes.CASTABLE,
}


def check_dtype(framework: str, name: str, dtype: str) -> None:
    is_missing = dtype in _NOT_IN_PADDLE if framework == "paddle" else dtype not in dtypes.NUMPY
    if is_missing:
        raise ValueError(f"{name!r} has dtype {dtype}, which {framework} lacks")


def to_numpy(tensor: torch.Tensor) -> Any:
    name = ops.dtype_name(tensor.dtype)
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return ops.as_bits(tensor).numpy().view(getattr(ml_dtypes, name))
    return tensor.numpy()


def convert(tensor: torch.Tensor, framework: str) -> Any:
    if framework == "torch":
        return tensor
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if framework == "numpy":
        return to_numpy(tensor)
    import paddle

    if (name := ops.dtype_name(tensor.dtype)) in _PADDLE_FLOAT8:
        return paddle.from_dlpack(tensor.view(torch.uint8).contiguous()).view(getattr(paddle, name))
    return paddle.from_dlpack(tensor.contiguous())


def is_paddle(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ()))


def _from_paddle(value: Any) -> torch.Tensor:
    import paddle

    if (name := str(value.dtype).removeprefix("paddle.")) in _PADDLE_FLOAT8:
        return dlpack.from_dlpack(value.view(paddle.uint8)).view(ops.torch_dtype(name))
    return dlpack.from_dlpack(value)


def as_torch(value: Any) -> Any:
    """A torch tensor for any library's. Anything else is given back as it is."""
    if is_paddle(value):
        return _from_paddle(value.detach())
    value = numpy.asarray(value) if isinstance(value, numpy.generic) else value
    if not isinstance(value, numpy.ndarray) or value.dtype.name not in dtypes.NUMPY:
        return value
    array = numpy.require(value, value.dtype.newbyteorder("="), ["C", "W"])
    dtype = ops.torch_dtype(array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array.reshape(-1).view("uint8")).view(dtype).view(array.shape)
