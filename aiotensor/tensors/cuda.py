"""Every call that aiotensor makes to CUDA, and no logic. Tests put a double in `calls`.

Calls made in workers first select their device, and stay on it: a new thread starts on device 0,
where any call would create a context.
"""

from collections.abc import Callable
from typing import Any

import torch


class CudaCalls:
    def index_of(self, tensor: torch.Tensor) -> int | None:
        return tensor.device.index if tensor.is_cuda else None

    def is_started(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def current_stream(self, index: int) -> Any:
        return torch.cuda.current_stream(index)

    def default_stream(self, index: int) -> Any:
        return torch.cuda.default_stream(index)

    def new_stream(self, index: int) -> Any:
        torch.cuda.set_device(index)
        return torch.cuda.Stream(index)

    def pinned(self, nbytes: int, index: int) -> torch.Tensor:
        torch.cuda.set_device(index)
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, stream: Any) -> torch.Tensor:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream):
            return torch.empty(shape, dtype=dtype, device=stream.device)

    def wait_for(self, stream: Any, other: Any) -> None:
        torch.cuda.set_device(stream.device)
        stream.wait_stream(other)

    def enqueue(self, stream: Any, copies: Callable[[], None]) -> None:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream):
            copies()

    def record(self, stream: Any) -> Any:
        torch.cuda.set_device(stream.device)
        return stream.record_event(torch.cuda.Event(blocking=True))  # sleeps, not spins


calls = CudaCalls()
