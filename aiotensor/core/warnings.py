"""`AiotensorWarning`, and how it gets from the code that notices a problem to the caller.

Problems are noticed in tasks and worker threads, where `warnings.warn` would blame a line of
aiotensor and a filter of "error" would break the pipeline halfway. So `warn` only records a
message. The outermost public call issues all its messages as one warning when it returns, in the
caller's thread and attributed to the caller's line.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from types import FrameType


class AiotensorWarning(UserWarning):
    """A call worked, but probably not in the way that was meant.

    For example, a conversion left out a tensor that it could not name. The message names what is
    affected and says how to avoid it. A call issues at most one warning, when it has done its work.
    A problem that would give wrong weights is an error instead.

    Example:
        To treat these warnings as errors:

        ```python
        import warnings

        warnings.simplefilter("error", aiotensor.AiotensorWarning)
        ```
    """


@dataclass
class _Messages:
    texts: list[str] = field(default_factory=list)
    is_open: bool = True  # a task that a call starts may outlive the call


_messages: ContextVar[_Messages | None] = ContextVar("aiotensor_warnings", default=None)


def warn(message: str) -> None:
    """Add `message` to the warning of the running call, or issue it now if no call is running."""
    messages = _messages.get()
    if messages and messages.is_open:
        messages.texts.append(message)
    else:
        _issue(message)


@contextmanager
def gather_warnings() -> Iterator[None]:
    """Issue the block's messages as one warning, unless it raises or is inside another block."""
    outer = _messages.get()
    if outer and outer.is_open:
        yield
        return
    messages = _Messages()
    # The variable is not reset: an abandoned coroutine is closed in another context.
    _messages.set(messages)
    try:
        yield
    finally:
        messages.is_open = False
    if messages.texts:
        _issue("\n".join(dict.fromkeys(messages.texts)))


def worker_context() -> Context:
    """Return an otherwise empty context in which `warn` reaches the running call."""
    context = Context()
    context.run(_messages.set, _messages.get())
    return context


def list_names(names: Sequence[str], limit: int = 5) -> str:
    """Quote the first `limit` names for a message, and count the others."""
    shown = ", ".join(repr(name[:200]) for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def _issue(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and _package_of(frame) in ("aiotensor", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AiotensorWarning, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
