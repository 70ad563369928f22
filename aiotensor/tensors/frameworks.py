"""The `framework` option: converts between torch tensors and those of NumPy and Paddle.

The rest of the package works on torch tensors. A conversion shares memory wherever it can.
"""

import sys
from typing import Any

import numpy
import torch
from torch.utils import dlpack

from aiotensor.format import dtypes
from aiotensor.tensors import ops
from aiotensor.tensors.openmp import single_threaded

# These dtypes are exchanged as uint8, because DLPack in older versions of torch lacks them.
_PADDLE_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_NOT_IN_PADDLE = frozenset(dtypes.ITEMSIZE) - {
    *("bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"),
    *_PADDLE_FLOAT8,
    *dtypes.CASTABLE,
}


def check_dtype(framework: str, name: str, dtype: str) -> None:
    """Raise `ValueError` if `framework`, which is "numpy" or "paddle", lacks the dtype."""
    is_missing = dtype in _NOT_IN_PADDLE if framework == "paddle" else dtype not in dtypes.NUMPY
    if is_missing:
        raise ValueError(f"{name!r} has dtype {dtype}, which {framework} lacks")


def to_numpy(tensor: torch.Tensor) -> Any:
    """Return an array over a CPU tensor's memory. bfloat16 and float8 need `ml_dtypes`."""
    dtype = ops.dtype_name(tensor.dtype)
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        return ops.as_bits(tensor).numpy().view(getattr(ml_dtypes, dtype))
    return tensor.numpy()


def from_torch(tensor: torch.Tensor, framework: str) -> Any:
    """Return `tensor` as a tensor of `framework`."""
    if framework == "torch":
        return tensor
    with single_threaded():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if framework == "paddle":
            tensor = tensor.contiguous()
    if framework == "numpy":
        return to_numpy(tensor)
    import paddle

    if (dtype := ops.dtype_name(tensor.dtype)) in _PADDLE_FLOAT8:
        as_uint8 = paddle.from_dlpack(tensor.view(torch.uint8))
        return as_uint8.view(getattr(paddle, dtype))
    return paddle.from_dlpack(tensor)


def is_paddle(value: object) -> bool:
    """Return whether `value` is a Paddle tensor, without importing Paddle."""
    return isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ()))


def _from_paddle(value: Any) -> torch.Tensor:
    import paddle

    if (dtype := str(value.dtype).removeprefix("paddle.")) in _PADDLE_FLOAT8:
        return dlpack.from_dlpack(value.view(paddle.uint8)).view(ops.torch_dtype(dtype))
    return dlpack.from_dlpack(value)


def to_torch(value: Any) -> Any:
    """Return a Paddle tensor or NumPy array as a torch tensor, and any other value unchanged.

    An array is copied unless it is contiguous, writable and in native byte order.
    """
    if is_paddle(value):
        return _from_paddle(value.detach())
    if isinstance(value, numpy.generic):
        value = numpy.asarray(value)
    if not isinstance(value, numpy.ndarray) or value.dtype.name not in dtypes.NUMPY:
        return value
    array = numpy.require(value, value.dtype.newbyteorder("="), ["C", "W"])
    dtype = ops.torch_dtype(array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    # The array goes through uint8 because `from_numpy` rejects the dtypes of ml_dtypes.
    return torch.from_numpy(array.reshape(-1).view("uint8")).view(dtype).view(array.shape)
