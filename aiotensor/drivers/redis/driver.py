"""The Redis driver."""

import os
import ssl
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from urllib.parse import urlsplit

from aiotensor.core import urls
from aiotensor.core.checks import DEFAULT_TIMEOUT, checked_count, checked_seconds
from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    IntegrityError,
    NotFoundError,
    SourceChangedError,
)
from aiotensor.core.loop_thread import LoopThread
from aiotensor.drivers.base import BufferingDriver, IsFolderError
from aiotensor.drivers.redis import layout, pieces
from aiotensor.drivers.redis.direct import Direct
from aiotensor.drivers.redis.layout import Account, Head
from aiotensor.drivers.redis.server import Server
from aiotensor.drivers.redis.source import RedisSource
from aiotensor.drivers.redis.writing import SETS_AT_ONCE, Lifetimes, Writing
from aiotensor.drivers.sockets import ConnectionPool, tls_context

# With Redis's own header, a value of a full MiB would take the allocator's next size, 1.25 MiB.
_CHUNK_NBYTES = (1 << 20) - 64
_LARGEST_VALUE_NBYTES = 512 << 20
_LONGEST_SECONDS = 10**10


def _milliseconds(name: str, seconds: float) -> int:
    if checked_seconds(name, seconds) > _LONGEST_SECONDS:
        raise ValueError(f"{name} must be at most {_LONGEST_SECONDS:,} seconds")
    return max(1, round(seconds * 1000))


class RedisDriver(BufferingDriver):
    request_nbytes = 8 << 20
    counts_requests = True

    def __init__(
        self,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        ca_file: str | os.PathLike[str] | None = None,
        concurrency: int = 8,
        in_place: bool = True,
        chunk_nbytes: int = _CHUNK_NBYTES,
        ttl: float | None = None,
        grace: float = 300,
        lease: float = 300,
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        self._timeout = checked_seconds("timeout", timeout)
        self._chunk_nbytes = checked_count("chunk_nbytes", chunk_nbytes)
        if chunk_nbytes > _LARGEST_VALUE_NBYTES:
            raise ValueError("chunk_nbytes must be at most 512 MiB")
        self._lives = Lifetimes(
            lease=_milliseconds("lease", lease),
            grace=0 if grace == 0 else _milliseconds("grace", grace),
            ttl=0 if ttl is None else _milliseconds("ttl", ttl),
        )
        self._ca_file = ca_file
        self._tls: ssl.SSLContext | None = tls_context(ca_file) if ca_file else None
        self._in_place = in_place
        self._pool = ConnectionPool(self._timeout)
        self._servers: dict[Account, Server] = {}
        self._loop = LoopThread(in_background=True)

    def _locate(self, url: str) -> tuple[Server, str]:
        account, name = layout.parse_url(url)
        if account not in self._servers:
            self._servers[account] = Server(account, self._loop, self._timeout, self._ca_file)
        return self._servers[account], name

    async def _direct(self, server: Server) -> Direct:
        is_secure = server.account.is_secure
        if is_secure and not self._tls:
            self._tls = await self._pool.workers.run(tls_context, None)
        return Direct(
            server, self._pool if self._in_place else None, self._tls if is_secure else None
        )

    async def _writing(self, server: Server, name: str) -> Writing:
        return Writing(await self._direct(server), name, self._chunk_nbytes, self._lives)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[RedisSource]:
        server, name = self._locate(url)
        if name.endswith("/"):
            raise IsFolderError()
        value = await server.command("GET", layout.head_key(name))
        if value is not None:
            head, explain = Head.decode(value), partial(_explain_loss, server, name, value)
            source = partial(
                RedisSource, head.size, head.generation, partial(head.runs, name), explain
            )
        elif found := await _find_pieces(server, name):
            source = partial(RedisSource, found.size, None, found.runs_for, _explain_lost_piece)
        else:
            raise NotFoundError("not found: Redis has no object of this name")
        yield source(await self._direct(server))

    def sibling(self, url: str, name: str) -> str:
        query = urlsplit(url).query
        return urls.sibling(url, name) + (query and f"?{query}")

    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        room = (SETS_AT_ONCE + 2) * self._chunk_nbytes
        return room if size is None else min(room, 2 * size)

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        size: int | None,
        overwrite: bool,
        if_version: str | None,
        **_: object,
    ) -> None:
        server, name = self._locate(url)
        if name.endswith("/"):
            raise ValueError("a Redis URL to save to must name an object, not a folder")
        layout.check_chunk_count((size or 0) // self._chunk_nbytes)
        writing = await self._writing(server, name)
        await writing.save(chunks, overwrite=overwrite, if_version=if_version)

    async def delete(self, url: str) -> None:
        writing = await self._writing(*self._locate(url))
        await writing.delete()

    async def aclose(self) -> None:
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(closing(self._loop))
            cleanup.enter_context(closing(self._pool))
            for server in self._servers.values():
                cleanup.push_async_callback(server.aclose)


async def _explain_loss(server: Server, name: str, opened: bytes) -> AiotensorError:
    if await server.command("GET", layout.head_key(name)) != opened:
        return SourceChangedError(
            "the object was replaced or removed, and its grace period is over"
        )
    return IntegrityError("a chunk of the object is missing or cut; Redis may have evicted it")


async def _find_pieces(server: Server, name: str) -> pieces.Pieces | None:
    with suppress(AccessError):  # a user may be confined to our own keys
        return await pieces.Pieces.find(server, name)
    return None


async def _explain_lost_piece() -> AiotensorError:
    return pieces.lost()
