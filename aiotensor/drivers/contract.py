"""What a driver is. docs/drivers.md describes the optional methods."""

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


class Driver(Protocol):
    """Moves the bytes of one kind of store."""

    def open(self, url: str) -> AbstractAsyncContextManager[Source]:
        """Pin the object's current version, or raise `NotFoundError`."""


class IsFolderError(NotFoundError):
    """There is no object at the URL, because it names a folder."""
