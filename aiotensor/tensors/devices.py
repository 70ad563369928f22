"""Allocates tensors on a device, and orders the copies to and from it.

`CudaDevice` keeps three rules:

- Tensors are allocated on the caller's stream, so the caller can use them like tensors that it
  allocated itself.
- Copies run on a side stream, which first waits for the caller's stream. Kernels queued by the
  caller may still be computing a tensor that is being saved, or using memory that torch has just
  handed out again.
- A worker returns only after an event recorded behind its copies has fired, even if a copy
  raised. By then the staging buffer is free, and the tensor is ready on every stream.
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
    """The CPU, or any other device whose copies block. Its methods run in workers."""

    non_blocking = False
    """The `non_blocking` argument for the copies that are passed to `run_copies`."""

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_host = device.type == "cpu"
        self.is_meta = device.type == "meta"
        self.allocator: Allocator = allocate_pageable
        """Allocates the kind of staging buffer that this device copies from fastest."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.is_host:
            return ops.empty_on_host(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def run_copies(self, copies: Callable[[], None]) -> None:
        """Call `copies`, and return when the device has completed them."""
        copies()

    def compute(self, work: Callable[[], None]) -> None:
        """Call `work`, and return when the device has completed it.

        Use this instead of `run_copies` for work that creates tensors for the caller: on CUDA it
        runs on the caller's stream, so the new tensors belong to that stream.
        """
        work()


HOST = Device(torch.device("cpu"))


@dataclass(frozen=True)
class _PinnedAllocator:
    """Allocates page-locked staging buffers. Allocators for the same GPU compare equal."""

    index: int

    def __call__(self, nbytes: int) -> memoryview:
        with suppress(RuntimeError):  # pageable memory is slower, but just as correct
            return ops.memory_of(cuda.calls.allocate_pinned(nbytes, self.index), 0, nbytes)
        return allocate_pageable(nbytes)


class CudaDevice(Device):
    """One GPU, as used by one call. Each worker copies on a side stream of its own."""

    non_blocking = True

    def __init__(self, index: int, cuda_context: CudaContext) -> None:
        super().__init__(torch.device("cuda", index))
        if index >= (count := cuda.calls.device_count()):
            raise ValueError(f"there is no device cuda:{index}; torch finds {count} GPUs")
        self.allocator = _PinnedAllocator(index)
        self._callers_stream = cuda_context.streams.get(index) or cuda.calls.default_stream(index)
        self._per_thread = threading.local()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return cuda.calls.empty(shape, dtype, self._callers_stream)

    def run_copies(self, copies: Callable[[], None]) -> None:
        if not hasattr(self._per_thread, "side_stream"):
            self._per_thread.side_stream = cuda.calls.new_stream(self.torch_device.index)
        side_stream = self._per_thread.side_stream
        cuda.calls.wait_stream(side_stream, self._callers_stream)
        _run_and_wait(side_stream, copies)

    def compute(self, work: Callable[[], None]) -> None:
        _run_and_wait(self._callers_stream, work)


def _run_and_wait(stream: object, work: Callable[[], None]) -> None:
    try:
        cuda.calls.enqueue(stream, work)
    finally:
        cuda.calls.record_event(stream).synchronize()


def resolve_device(device: object, cuda_context: CudaContext) -> Device:
    """Return the `Device` for a `device` option. A bare "cuda" is the caller's current GPU."""
    if isinstance(device, int) and not isinstance(device, bool):
        device = f"cuda:{device}"
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a string or a torch.device, not {type(device).__name__}")
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}") from error
    if parsed.type == "cuda":
        index = cuda_context.device if parsed.index is None else parsed.index
        return CudaDevice(index, cuda_context)
    if parsed.type == "cpu":
        return HOST
    try:
        torch.empty(0, device=parsed)
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ValueError(f"torch cannot use the device {device!r} here") from error
    return Device(parsed)


class DeviceCache:
    """Finds the `Device` of an existing tensor. Tensors on the same device share one `Device`."""

    def __init__(self, cuda_context: CudaContext) -> None:
        self._cuda_context = cuda_context
        self._devices: dict[object, Device] = {}

    def device_of(self, tensor: torch.Tensor) -> Device:
        index = cuda.calls.index_of(tensor)
        device = tensor.device if index is None else index
        if device not in self._devices:
            self._devices[device] = resolve_device(device, self._cuda_context)
        return self._devices[device]
