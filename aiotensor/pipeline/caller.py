"""The caller's current CUDA device and streams, which are per thread and so must be carried."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Caller:
    device: int = 0
    streams: dict[int, Any] = field(default_factory=dict)


bridged: ContextVar[Caller | None] = ContextVar("aiotensor_caller", default=None)
"""Set by the sync facade, whose loop is not on the caller's thread."""


def this_thread() -> Caller:
    """Never imports torch or starts CUDA: until both have happened, all is at its default."""
    if not hasattr(sys.modules.get("torch"), "compiler"):  # also while it is being imported
        return Caller()
    from aiotensor.pipeline import cuda

    if not cuda.calls.is_started():
        return Caller()
    streams = {i: cuda.calls.current_stream(i) for i in range(cuda.calls.device_count())}
    return Caller(cuda.calls.current_device(), streams)


def current() -> Caller:
    return bridged.get() or this_thread()
