"""Where tensors live, and how copies to and from there are ordered.

The rules on CUDA, all kept by `CudaDevice`:

- Tensors are allocated on the caller's stream, so they belong to it like any of the caller's.
- A side stream waits for the caller's stream before it copies. Kernels queued there may still be
  producing what is saved, or using the memory that was just allocated.
- A worker returns only once an event behind its copies has fired, also after an error. From then
  on the staging buffer is free, and the tensor is ready on every stream.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.tensors import cuda, ops
from aiotensor.tensors.options import CudaContext


class Device:
    """The CPU, or any device whose copies block."""

    non_blocking = False

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_host = device.type == "cpu"
        self.is_meta = device.type == "meta"
        self.allocator: Allocator = allocate_pageable

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.is_host:
            return ops.empty_on_host(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def run(self, copies: Callable[[], None]) -> None:
        """Call `copies`, and return when they have completed."""
        copies()

    def compute(self, work: Callable[[], None]) -> None:
        """As `run`, for work that makes tensors for the caller."""
        work()


HOST = Device(torch.device("cpu"))


@dataclass(frozen=True)
class _Pinned:
    index: int

    def __call__(self, nbytes: int) -> memoryview:
        with suppress(RuntimeError):  # pageable memory is slower, but as right
            return ops.memory_of(cuda.calls.pinned(nbytes, self.index), 0, nbytes)
        return allocate_pageable(nbytes)


class CudaDevice(Device):
    non_blocking = True

    def __init__(self, index: int, cuda_context: CudaContext) -> None:
        super().__init__(torch.device("cuda", index))
        if index >= (count := cuda.calls.device_count()):
            raise ValueError(f"there is no device cuda:{index}; torch finds {count} GPUs")
        self.allocator = _Pinned(index)
        self._callers_stream = cuda_context.streams.get(index) or cuda.calls.default_stream(index)
        self._side = threading.local()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return cuda.calls.empty(shape, dtype, self._callers_stream)

    def run(self, copies: Callable[[], None]) -> None:
        if not hasattr(self._side, "stream"):
            self._side.stream = cuda.calls.new_stream(self.torch_device.index)
        cuda.calls.wait_for(self._side.stream, self._callers_stream)
        _complete(self._side.stream, copies)

    def compute(self, work: Callable[[], None]) -> None:
        _complete(self._callers_stream, work)


def _complete(stream: object, work: Callable[[], None]) -> None:
    try:
        cuda.calls.enqueue(stream, work)
    finally:
        cuda.calls.record(stream).synchronize()


def named(device: object, cuda_context: CudaContext) -> Device:
    """The place for a `device` option."""
    if isinstance(device, int) and not isinstance(device, bool):
        device = f"cuda:{device}"
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a string or a torch.device, not {type(device).__name__}")
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}") from error
    if parsed.type == "cuda":
        return CudaDevice(
            cuda_context.device if parsed.index is None else parsed.index, cuda_context
        )
    if parsed.type == "cpu":
        return HOST
    try:
        torch.empty(0, device=parsed)
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ValueError(f"torch cannot use the device {device!r} here") from error
    return Device(parsed)


class DeviceCache:
    """The places of the caller's own tensors."""

    def __init__(self, cuda_context: CudaContext) -> None:
        self._cuda_context = cuda_context
        self._known: dict[object, Device] = {}

    def of(self, tensor: torch.Tensor) -> Device:
        index = cuda.calls.index_of(tensor)
        device = tensor.device if index is None else index
        if device not in self._known:
            self._known[device] = named(device, self._cuda_context)
        return self._known[device]
