"""The form in which a call wants its tensors. Checked at the call, without torch.

The caller's current CUDA device and streams, which are per thread and so must be carried.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiotensor.pipeline.progress import Progress, check_progress

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest

_FRAMEWORKS = ("torch", "numpy", "paddle")


@dataclass(frozen=True)
class CudaContext:
    device: int = 0
    streams: dict[int, Any] = field(default_factory=dict)


bridged_cuda_context: ContextVar[CudaContext | None] = ContextVar("aiotensor_caller", default=None)
"""Set by the sync facade, whose loop is not on the caller's thread."""


def thread_cuda_context() -> CudaContext:
    """Never imports torch or starts CUDA: until both have happened, all is at its default."""
    if not hasattr(sys.modules.get("torch"), "compiler"):  # also while it is being imported
        return CudaContext()
    from aiotensor.tensors import cuda

    if not cuda.calls.is_started():
        return CudaContext()
    streams = {i: cuda.calls.current_stream(i) for i in range(cuda.calls.device_count())}
    return CudaContext(cuda.calls.current_device(), streams)


def current_cuda_context() -> CudaContext:
    return bridged_cuda_context.get() or thread_cuda_context()


@dataclass(frozen=True, kw_only=True)
class TensorOptions:
    """Must be made on the caller's thread."""

    device: object = "cpu"
    dtype: object = None
    framework: str = "torch"
    transform: Callable[[str, Any], Any] | None = None
    progress: Progress = None
    cuda_context: CudaContext = field(default_factory=current_cuda_context)

    def __post_init__(self) -> None:
        check_progress(self.progress)
        if self.framework not in _FRAMEWORKS:
            raise ValueError(f"framework must be one of {_FRAMEWORKS}, not {self.framework!r}")
        transform = self.transform
        if transform is not None and (
            not callable(transform) or inspect.iscoroutinefunction(transform)
        ):
            raise TypeError("transform must be a plain function of a name and a tensor")

    def new_request(self) -> "TensorRequest":
        from aiotensor.tensors.request import TensorRequest  # imports torch, so only in a worker

        return TensorRequest(self)
