"""A thin wrapper around the `torch.cuda` calls that loads and saves use.

The wrapper holds no logic, so that tests can replace `calls` with a fake and check the ordering
rules of `devices` without a GPU.

Each method that works on a GPU selects it first. A new thread starts on device 0, and any CUDA call
there would create a context on a GPU that the application may not be using. Except for
`set_device`, the methods leave the thread's current device as they found it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from aiotensor.tensors import allocation


class CudaCalls:
    """The real CUDA calls. An `index` is the number of a GPU."""

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """Return the GPU that holds `tensor`, or None if it is not a CUDA tensor."""
        return tensor.device.index if tensor.is_cuda else None

    def is_initialized(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def set_device(self, index: int) -> None:
        torch.cuda.set_device(index)

    def device(self, index: int) -> AbstractContextManager[object]:
        """Return a context within which `index` is the current device."""
        return torch.cuda.device(index)

    def current_stream(self, index: int) -> Any:
        return torch.cuda.current_stream(index)

    def set_stream(self, stream: Any) -> None:
        """Make `stream` the current stream of its GPU, on this thread."""
        with torch.cuda.device(stream.device):
            torch.cuda.set_stream(stream)

    def default_stream(self, index: int) -> Any:
        return torch.cuda.default_stream(index)

    def new_stream(self, index: int) -> Any:
        with torch.cuda.device(index):
            return torch.cuda.Stream(index)

    def allocate_pinned(self, nbytes: int, index: int) -> torch.Tensor:
        with torch.cuda.device(index):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, stream: Any) -> torch.Tensor:
        """Allocate a tensor that torch's caching allocator assigns to `stream`."""
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            return allocation.empty(shape, dtype, stream.device)

    def wait_stream(self, stream: Any, other: Any) -> None:
        """Make later work on `stream` wait for the work queued on `other`. Does not block."""
        with torch.cuda.device(stream.device):
            stream.wait_stream(other)

    def enqueue(self, stream: Any, work: Callable[[], None]) -> None:
        """Call `work` with `stream` as the current stream."""
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            work()

    def record_event(self, stream: Any) -> Any:
        """Return an event that fires when the work queued on `stream` so far has completed."""
        with torch.cuda.device(stream.device):
            # A thread that waits for a blocking event sleeps instead of spinning.
            return stream.record_event(torch.cuda.Event(blocking=True))

    def has_fired(self, event: Any) -> bool:
        with torch.cuda.device(event.device):
            return bool(event.query())

    def synchronize(self, event: Any) -> None:
        """Block until `event` has fired."""
        with torch.cuda.device(event.device):
            event.synchronize()


calls = CudaCalls()
