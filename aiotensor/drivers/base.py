"""What a driver is. docs/drivers.md describes the optional methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from aiotensor.core.errors import NotFoundError, SourceChangedError, already_exists


class Source(Protocol):
    """One version of one object."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str | None:
        """Equal for equal content, also across processes; None if the store cannot tell."""

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        """Fill all of `buffer` from the version opened, or raise.

        Called concurrently, never with an empty buffer, and never past `size`. Once this
        returns or raises, cancellation included, the buffer must not be touched again.
        """


class ThreadedSource(ABC):
    """A built-in source that receives in a thread, and can go on working there."""

    @abstractmethod
    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        """May call `on_filled` in the thread that filled the buffer, while the bytes are in cache.

        That saves the caller a hop. `on_filled` never raises.
        """


class Step(NamedTuple):
    buffer: memoryview
    offset: int
    on_filled: Callable[[], None] | None


class SteppingSource(ThreadedSource):
    """One for which several small reads cost no more than a large one."""

    @abstractmethod
    async def read_in_steps(self, steps: Sequence[Step]) -> None:
        """Read in one thread. Each `on_filled` runs before the next read, and may raise."""


class Driver(Protocol):
    """Moves the bytes of one kind of store."""

    def open(self, url: str) -> AbstractAsyncContextManager[Source]:
        """Pin the object's current version, or raise `NotFoundError`."""


class BufferingDriver(ABC):
    """A built-in driver that copies what it writes. Its `write` also takes `buffer_nbytes`."""

    @abstractmethod
    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        """The memory to set aside. More than is allowed only if less will not do."""


class IsFolderError(NotFoundError):
    """There is no object at the URL, because it names a folder."""

    def __init__(self, message: str = "this is a folder") -> None:
        super().__init__(message)


def check_conditions(found_version: str | None, overwrite: bool, if_version: str | None) -> None:
    """The conditions of a write, against the version that is stored, if any."""
    if found_version is not None and not overwrite:
        raise already_exists()
    if if_version not in (None, found_version):
        raise SourceChangedError("the object was replaced after it was read")
