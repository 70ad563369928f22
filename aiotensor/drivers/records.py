"""Keeps the small records in which the saves to one URL list their files.

`pipeline.save.leftovers` says what a record holds. By default each record is a hidden object
beside the checkpoint, named `.aiotensor-save-<hash of the checkpoint's name>-<record ID>`.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from aiotensor.core.errors import NotFoundError, SourceChangedError
from aiotensor.core.tasks import map_concurrently

if TYPE_CHECKING:
    from aiotensor.drivers.store import Store

MAX_RECORD_NBYTES = 16 << 20  # more than the names of two saves' shards can take

Request: TypeAlias = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""Awaits one call to a driver, with retries."""


class Records(Protocol):
    """The records of the saves to one URL, by ID."""

    async def put(self, record_id: str, data: bytes, *, overwrite: bool = True) -> None:
        """Store a record. Without `overwrite`, raise if the store cannot honour that option."""

    async def exists(self, record_id: str) -> bool: ...

    async def remove(self, record_id: str) -> None:
        """Remove the record, if it exists."""

    async def read_others(self, own_id: str) -> dict[str, bytes]:
        """Return every record but one. The result is empty if the user may not list them."""


class RecordKeepingDriver(ABC):
    """A built-in driver that cannot list a folder, and so keeps the records in its own way."""

    @abstractmethod
    def records(self, url: str, request: Request) -> Records:
        """Return the records of the saves to `url`."""


class ObjectRecords:
    """`Records` for any store that can list a folder and delete."""

    def __init__(self, store: Store, url: str, name: str) -> None:
        self._store = store
        self._url = url
        self._prefix = f".aiotensor-save-{short_hash(name)}-"

    def _url_of(self, record_id: str) -> str:
        return self._store.sibling(self._url, self._prefix + record_id)

    async def put(self, record_id: str, data: bytes, *, overwrite: bool = True) -> None:
        async def chunks() -> AsyncIterator[memoryview]:
            yield memoryview(data)

        url = self._url_of(record_id)
        await self._store.write(url, chunks(), size=len(data), overwrite=overwrite, durable=False)

    async def exists(self, record_id: str) -> bool:
        with suppress(NotFoundError):
            async with self._store.open(self._url_of(record_id)):
                return True
        return False

    async def remove(self, record_id: str) -> None:
        with suppress(NotFoundError):
            await self._store.delete(self._url_of(record_id))

    async def read_others(self, own_id: str) -> dict[str, bytes]:
        names = await self._store.names_beside(self._url, self._prefix)
        ids = sorted({name.removeprefix(self._prefix) for name in names} - {own_id})
        contents = await map_concurrently(ids, self._read, self._store.concurrency)
        return {id_: data for id_, data in zip(ids, contents, strict=True) if data is not None}

    async def _read(self, record_id: str) -> bytes | None:
        with suppress(SourceChangedError):  # its writer has just renewed it
            return await self._read_once(record_id)
        return await self._read_once(record_id)

    async def _read_once(self, record_id: str) -> bytes | None:
        with suppress(NotFoundError):
            async with self._store.open(self._url_of(record_id)) as reader:
                data = bytearray(min(reader.source.size, MAX_RECORD_NBYTES))
                await reader.read_into(memoryview(data), 0)
                return bytes(data)
        return None


def short_hash(name: str) -> str:
    """Return 16 hexadecimal digits that stand for a file name of any length and alphabet."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
