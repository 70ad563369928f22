"""memory:// URLs: objects that all clients of a process share until it ends. For tests."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from aiotensor.core.errors import NotFoundError
from aiotensor.drivers.base import IsFolderError, check_conditions

_publishing = threading.Lock()


class MemorySource:
    def __init__(self, data: bytes | bytearray) -> None:
        self.data = memoryview(data)
        self.size = len(data)
        self.version = secrets.token_hex(16)

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        await asyncio.sleep(0)
        buffer[:] = self.data[offset : offset + len(buffer)]


objects: dict[str, MemorySource] = {}


class MemoryDriver:
    is_local = True
    request_nbytes = 1 << 20  # copies are made on the loop
    concurrency = 2

    def __init__(self, *, timeout: float | None = None) -> None:
        pass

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

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        overwrite: bool,
        if_version: str | None,
        **_: object,
    ) -> None:
        data = bytearray()
        async for chunk in chunks:
            data += chunk
        with _publishing:
            check_conditions(
                objects[url].version if url in objects else None, overwrite, if_version
            )
            objects[url] = MemorySource(data)

    async def delete(self, url: str) -> None:
        with _publishing:
            if objects.pop(url, None) is None:
                raise NotFoundError("not found")
