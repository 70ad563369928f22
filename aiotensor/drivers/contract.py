"""What a driver is. docs/drivers.md describes the optional methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aiotensor._errors import NotFoundError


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
        self, buffer: memoryview, *, offset: int, then: Callable[[], None] | None = None
    ) -> None:
        """May call `then` in the thread that filled the buffer, while the bytes are in cache.

        That saves the caller a hop. `then` never raises.
        """


class Driver(Protocol):
    """Moves the bytes of one kind of store."""

    def open(self, url: str) -> AbstractAsyncContextManager[Source]:
        """Pin the object's current version, or raise `NotFoundError`."""


class IsFolderError(NotFoundError):
    """There is no object at the URL, because it names a folder."""
