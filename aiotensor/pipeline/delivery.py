"""The form in which a call wants its tensors. Checked at the call, without torch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiotensor.pipeline.caller import Caller, current
from aiotensor.pipeline.progress import Progress, check_progress

if TYPE_CHECKING:
    from aiotensor.pipeline.request import Request

_FRAMEWORKS = ("torch", "numpy", "paddle")


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """Must be made on the caller's thread."""

    device: object = "cpu"
    dtype: object = None
    framework: str = "torch"
    transform: Callable[[str, Any], Any] | None = None
    progress: Progress = None
    caller: Caller = field(default_factory=current)

    def __post_init__(self) -> None:
        check_progress(self.progress)
        if self.framework not in _FRAMEWORKS:
            raise ValueError(f"framework must be one of {_FRAMEWORKS}, not {self.framework!r}")
        transform = self.transform
        if transform is not None and (
            not callable(transform) or inspect.iscoroutinefunction(transform)
        ):
            raise TypeError("transform must be a plain function of a name and a tensor")

    def request(self) -> "Request":
        from aiotensor.pipeline.request import Request  # imports torch, so only in a worker

        return Request(self)
