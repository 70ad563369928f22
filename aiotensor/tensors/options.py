"""The options that shape a call's tensors, and the CUDA context that the call starts from.

Both are captured when the call starts, on the caller's thread. This module must not import torch,
because `import aiotensor` loads it.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from aiotensor.pipeline.progress import Progress, check_progress

if TYPE_CHECKING:
    from aiotensor.tensors.devices import CudaDevice
    from aiotensor.tensors.request import TensorRequest

T = TypeVar("T")
Args = TypeVarTuple("Args")

_FRAMEWORKS = ("torch", "numpy", "paddle")


@dataclass(frozen=True)
class CudaContext:
    """The caller's current GPU and streams, and the GPUs that one call uses.

    torch keeps the current GPU and streams per thread, so a call has to carry them to its workers.
    """

    device: int = 0
    streams: dict[int, Any] = field(default_factory=dict)
    """The current stream of each GPU, by index. A GPU without an entry uses its default stream."""
    gpus: dict[int, "CudaDevice"] = field(default_factory=dict)
    """Each GPU that the call has used so far, by index. `devices.resolve_device` adds them."""

    def run(self, function: Callable[[*Args], T], *args: *Args, gpu: int | None = None) -> T:
        """Call `function` in this worker, with the caller's current GPU and streams.

        All code of the application or of its modules must run this way, so that its `.cuda()`
        means what it does in the caller. `gpu` selects another GPU than the caller's. Kernels that
        `function` queues may still be running when this returns: `catch_up` waits for them.
        """
        if not self.streams and gpu is None:
            return function(*args)
        from aiotensor.tensors.devices import callers_selection

        with callers_selection(self, gpu):
            return function(*args)

    async def catch_up(self) -> None:
        """Wait for the work that is queued on the caller's stream of each GPU in `gpus`."""
        for gpu in list(self.gpus.values()):
            await gpu.catch_up()


bridged_cuda_context: ContextVar[CudaContext | None] = ContextVar("aiotensor_caller", default=None)
"""The caller's context during a blocking call, whose event loop runs on another thread."""


def thread_cuda_context() -> CudaContext:
    """Return this thread's CUDA context, without importing torch or initializing CUDA.

    Until the application has done both, the device and the streams can only be the defaults.
    """
    # `torch.compiler` is set late in torch's import, so this also covers an import in flight.
    if not hasattr(sys.modules.get("torch"), "compiler"):
        return CudaContext()
    from aiotensor.tensors import cuda

    if not cuda.calls.is_initialized():
        return CudaContext()
    streams = {i: cuda.calls.current_stream(i) for i in range(cuda.calls.device_count())}
    return CudaContext(cuda.calls.current_device(), streams)


def current_cuda_context() -> CudaContext:
    """Return the CUDA context of the application's thread, in an async or a blocking call."""
    bridged = bridged_cuda_context.get()
    return replace(bridged, gpus={}) if bridged else thread_cuda_context()


@dataclass(frozen=True, kw_only=True)
class TensorOptions:
    """The form in which a call wants its tensors.

    Create it on the caller's thread, not in a worker, because it captures the CUDA context.
    `device` and `dtype` need torch, so `new_request` validates them later.
    """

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
            raise TypeError("transform must be a synchronous function of a name and a tensor")

    def new_request(self) -> "TensorRequest":
        """Return an empty request with these options. Call it in a worker: it imports torch."""
        from aiotensor.tensors.request import TensorRequest

        return TensorRequest(self)
