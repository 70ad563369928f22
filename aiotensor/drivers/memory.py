"""The driver for memory:// URLs, which is meant for tests.

All clients of a process share the objects, which last until they are deleted or the process ends.
"""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from aiotensor.core.errors import NotFoundError
from aiotensor.drivers.base import EntryListingDriver, IsFolderError, check_conditions
from aiotensor.drivers.commit import State, track

_objects_lock = threading.Lock()  # clients may run on loops in different threads


class MemorySource:
    """One version of an object. A write replaces the source, and never modifies it."""

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = memoryview(data)
        self.size = len(data)
        self.version = secrets.token_hex(16)

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        await asyncio.sleep(0)  # let other tasks run, as a real store would
        buffer[:] = self.data[offset : offset + len(buffer)]


objects: dict[str, MemorySource] = {}
"""The stored objects, by URL."""


class MemoryDriver(EntryListingDriver):
    """Keeps objects in the `objects` dict of this module."""

    is_local = True
    request_nbytes = 1 << 20  # small, because each read is a copy that blocks the event loop
    concurrency = 2
    fences_commits = True  # a commit is over before `write` returns or raises

    def __init__(self, *, timeout: float | None = None) -> None:
        """`timeout` is ignored. It is accepted because the other built-in drivers take it."""

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[MemorySource]:
        source = objects.get(url)
        if source is None:
            raise IsFolderError() if await self.list_folder(url) else NotFoundError("not found")
        yield source

    def sibling(self, url: str, name: str) -> str:
        return f"{url.rpartition('/')[0]}/{name}"

    async def list_folder(self, url: str) -> dict[str, str]:
        folder = url.removesuffix("/") + "/"
        names = (other.removeprefix(folder) for other in list(objects) if other.startswith(folder))
        return {name: folder + name for name in names if "/" not in name}

    async def list_entries(self, folder_url: str, limit: int) -> list[str]:
        paths = (
            url.removeprefix(folder_url) for url in list(objects) if url.startswith(folder_url)
        )
        return list({path.partition("/")[0] for path in paths})

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        overwrite: bool,
        if_version: str | None,
        **_: object,
    ) -> None:
        commit, data = track(url), bytearray()
        async for chunk in chunks:
            data += chunk
        with _objects_lock:
            found_version = objects[url].version if url in objects else None
            check_conditions(found_version, overwrite, if_version)
            objects[url] = MemorySource(data)
            commit.state = State.COMMITTED

    async def delete(self, url: str) -> None:
        with _objects_lock:
            if objects.pop(url, None) is None:
                raise NotFoundError("not found")
