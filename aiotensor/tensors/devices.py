"""Allocates tensors on a device, and orders the copies to and from it.

`CudaDevice` keeps four rules:

- Tensors are allocated on the caller's stream, so the caller can use them like tensors that it
  allocated itself.
- Copies run on a side stream, and only after the work that the caller had queued. That work may
  still be computing a tensor that is being saved, or using memory that torch has just handed out
  again.
- A call waits for that work on the event loop, with `catch_up`, and not in a worker. The queue of a
  busy GPU can be seconds long, and other calls need the workers.
- A worker returns only after an event recorded behind its copies has fired, even if a copy
  raised. By then the staging buffer is free, and the tensor is ready on every stream.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch

from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.tensors import allocation, cuda, ops
from aiotensor.tensors.options import CudaContext

_log = logging.getLogger("aiotensor")

# An event is polled, because a thread that blocks on one cannot be cancelled.
_POLL_SECONDS = 0.002


class Device:
    """The CPU, or any other device whose copies block. Its methods run in workers."""

    non_blocking = False
    """The `non_blocking` argument for the copies that are passed to `run_copies`."""
    gpu: int | None = None
    """The index of a CUDA device."""
    has_caught_up = False
    """True once the work that the caller queued before the call is known to have completed."""

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_host = device.type == "cpu"
        self.is_meta = device.type == "meta"
        self.allocator: Allocator = allocate_pageable
        """Allocates the kind of staging buffer that this device copies from fastest."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.is_host:
            return ops.empty_on_host(shape, dtype)
        return allocation.empty(shape, dtype, self.torch_device)

    def run_copies(self, copies: Callable[[], None], *, after_caller: bool = True) -> None:
        """Call `copies`, and return when the device has completed them.

        With `after_caller`, they follow all the work that is queued on the caller's stream now, so
        the thread blocks for as long as that takes. Pass False if `catch_up` has already waited
        for the work that touches the memory of these copies.
        """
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
    _first_failure: threading.Lock = field(default_factory=threading.Lock, compare=False)
    """Taken by the first failure and never released, so that a call logs only one."""

    def __call__(self, nbytes: int) -> memoryview:
        try:
            return ops.memory_of(cuda.calls.allocate_pinned(nbytes, self.index), 0, nbytes)
        except RuntimeError as error:  # pageable memory is slower, but just as correct
            if self._first_failure.acquire(blocking=False):
                _log.warning(
                    "could not pin %d bytes of host memory, so copies for cuda:%d are slower: %s",
                    nbytes,
                    self.index,
                    str(error),
                )
        return allocate_pageable(nbytes)


class CudaDevice(Device):
    """One GPU, as used by one call. Each worker copies on a side stream of its own."""

    non_blocking = True

    def __init__(self, index: int, cuda_context: CudaContext) -> None:
        super().__init__(torch.device("cuda", index))
        if index >= (count := cuda.calls.device_count()):
            raise ValueError(f"there is no device cuda:{index}; torch finds {count} GPUs")
        self.gpu: int = index
        self.allocator = _PinnedAllocator(index)
        self._callers_stream = cuda_context.streams.get(index) or cuda.calls.default_stream(index)
        self._per_thread = threading.local()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return cuda.calls.empty(shape, dtype, self._callers_stream)

    async def catch_up(self) -> None:
        """Wait for the work that is queued on the caller's stream now, and for no later work."""
        event = cuda.calls.record_event(self._callers_stream)
        while not cuda.calls.has_fired(event):
            await asyncio.sleep(_POLL_SECONDS)
        self.has_caught_up = True

    def run_copies(self, copies: Callable[[], None], *, after_caller: bool = True) -> None:
        if not hasattr(self._per_thread, "side_stream"):
            self._per_thread.side_stream = cuda.calls.new_stream(self.gpu)
        side_stream = self._per_thread.side_stream
        if after_caller:
            cuda.calls.wait_stream(side_stream, self._callers_stream)
        _run_and_wait(side_stream, copies)

    def compute(self, work: Callable[[], None]) -> None:
        _run_and_wait(self._callers_stream, work)


def _run_and_wait(stream: object, work: Callable[[], None]) -> None:
    try:
        cuda.calls.enqueue(stream, work)
    finally:
        cuda.calls.synchronize(cuda.calls.record_event(stream))


@contextmanager
def callers_selection(cuda_context: CudaContext, gpu: int | None) -> Iterator[None]:
    """Give this thread the caller's current streams, and `gpu` or else the caller's device."""
    with ExitStack() as stack:
        # Only what differs is selected, because selecting a GPU creates a context on it.
        for index, stream in cuda_context.streams.items():
            if stream != (previous := cuda.calls.current_stream(index)):
                cuda.calls.set_stream(stream)
                stack.callback(cuda.calls.set_stream, previous)
        if gpu is not None:
            stack.enter_context(cuda.calls.device(gpu))
        elif cuda_context.streams and cuda.calls.current_device() != cuda_context.device:
            cuda.calls.set_device(cuda_context.device)
        yield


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
        gpus = cuda_context.gpus
        return gpus.get(index) or gpus.setdefault(index, CudaDevice(index, cuda_context))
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
