"""Tensors as bytes, whatever their dtype."""

import ctypes
import sys
from collections.abc import Hashable
from typing import Any, cast

import torch

from aiotensor._errors import FormatError
from aiotensor.format import dtypes, limits
from aiotensor.format.view import View

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

if sys.byteorder != "little":
    raise ImportError("aiotensor needs a little-endian machine")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype | None = getattr(torch, name, None)
    if dtype is None:
        raise FormatError(f"the dtype {name} needs a newer torch than {torch.__version__}")
    return dtype


def empty_on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """On the CPU, even if the program has set another default device."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def memory_of(tensor: torch.Tensor, start: int, nbytes: int) -> memoryview:
    """A view of a contiguous host tensor. Unlike `.numpy()`, it leaves the storage resizable."""
    # ctypes makes a class for each length, so one vast array stands for them all.
    array: Any = (ctypes.c_ubyte * sys.maxsize).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")[start : start + nbytes]


def over(buffer: memoryview, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with stride 1, which `view(-1)` does not give a lone element."""
    return tensor.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor).view(torch.uint8)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a dtype that torch can copy, and copies bit for bit."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """With any strides. Casts, or else keeps every bit."""
    if destination.dtype == source.dtype:
        destination, source = as_bits(destination), as_bits(source.resolve_conj().resolve_neg())
    destination.copy_(source)


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, free of autograd and of inference mode, which both refuse writes."""
    alias: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return cast(torch.Tensor, alias)


def count_write(tensor: torch.Tensor) -> None:
    """So that autograd, and a save that is running, notice."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself and 0 is not -0."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    one, other = (as_bits(t.resolve_conj().resolve_neg()).contiguous() for t in (one, other))
    return one.is_meta or torch.equal(as_bytes(one), as_bytes(other.to(one.device)))


def is_backed(tensor: torch.Tensor) -> bool:
    """Whether its storage still holds all of it. Offloading and FSDP resize storages."""
    if tensor.is_meta or not tensor.numel():
        return True
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = View(0, tuple(tensor.shape), tensor.stride()).span
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    return bool(needed <= tensor.untyped_storage().nbytes())


def memory_identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, while they live."""
    if not tensor.numel():
        return id(tensor)
    # A storage has one Python object for as long as it lives. Meta storages have no address.
    view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return id(tensor.untyped_storage()), tensor.dtype, view, tensor.is_conj(), tensor.is_neg()


def why_not_plain(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if not strided memory of a dtype of fixed width."""
    if tensor.is_quantized or dtype_name(tensor.dtype) not in dtypes.ITEMSIZE:
        return f"a quantized tensor ({dtype_name(tensor.dtype)})"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a sparse or otherwise unstrided tensor ({tensor.layout})"
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized lazy parameter"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}, with no plain data of its own"
    if not is_backed(tensor):
        return "a tensor whose storage was freed or shrunk"
    return f"a tensor of rank over {limits.RANK}" if tensor.dim() > limits.RANK else None
