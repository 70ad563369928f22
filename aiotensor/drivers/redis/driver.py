"""The driver for redis:// and rediss:// URLs, and the source that reads an open object."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any
from urllib.parse import unquote, urlsplit

from aiotensor.core import urls
from aiotensor.core.checks import DEFAULT_TIMEOUT, check_flags, checked_count, checked_seconds
from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    IntegrityError,
    NotFoundError,
    SourceChangedError,
    TransportError,
)
from aiotensor.core.loop_thread import LoopThread
from aiotensor.core.sizes import Size, checked_size
from aiotensor.core.tasks import run_all
from aiotensor.drivers.base import (
    BufferingDriver,
    Buffers,
    IsFolderError,
    ScanningDriver,
    ThreadedSource,
)
from aiotensor.drivers.commit import Commit, track
from aiotensor.drivers.net.pool import ConnectionPool
from aiotensor.drivers.net.streams import FilePath, TlsContext
from aiotensor.drivers.records import RecordKeepingDriver, Records, Request
from aiotensor.drivers.redis import layout, socket_client, tensorizer
from aiotensor.drivers.redis.commit import MAX_CONCURRENT_SETS, Lifetimes, ObjectWriter
from aiotensor.drivers.redis.layout import ConnectionInfo, Head, ValueRange
from aiotensor.drivers.redis.server import ReplicaError, Server
from aiotensor.drivers.redis.socket_client import SocketClient
from aiotensor.drivers.redis.table import Table
from aiotensor.drivers.redis.tls import TlsOptions

# Redis adds a header to each value, so a full MiB would take the allocator's next size, 1.25 MiB.
_DEFAULT_CHUNK_NBYTES = (1 << 20) - 64
_MAX_VALUE_NBYTES = 512 << 20  # Redis's limit on a string
_MAX_SECONDS = 10**10
_CHUNK_KEY_END = re.compile(r"[0-9a-f]{32}:\d+")


def _milliseconds(name: str, seconds: float) -> int:
    """Validate the option `name`, which is in seconds, and convert it to milliseconds."""
    if checked_seconds(name, seconds) > _MAX_SECONDS:
        raise ValueError(f"{name} must be at most {_MAX_SECONDS:,} seconds")
    return max(1, round(seconds * 1000))


@dataclass(frozen=True)
class RedisSource(ThreadedSource):
    """An open object: one generation of chunks, or a file that tensorizer stored.

    Reads go through the socket client. Whatever it cannot read is fetched through redis-py.
    """

    size: int
    version: str | None
    ranges_for: Callable[[int, int], Iterable[ValueRange]]
    """Maps an offset and a length in the object to the ranges of values that hold those bytes."""
    explain_loss: Callable[[], Awaitable[AiotensorError]]
    """Returns the error to raise when a value is missing or too short."""
    sockets: SocketClient

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        done = 0
        try:
            for node, group in groupby(self.ranges_for(offset, len(buffer)), self._node_for):
                value_ranges = list(group)
                count = await self.sockets.run(
                    node, socket_client.read_ranges, value_ranges, buffer[done:], on_filled
                )
                done += sum(value_range.nbytes for value_range in value_ranges[:count])
                for value_range in value_ranges[count:]:
                    buffer[done : done + value_range.nbytes] = await self._fetch(value_range)
                    done += value_range.nbytes
        except TransportError as error:
            error.nbytes_done += done
            raise

    def _node_for(self, value_range: ValueRange) -> tuple[str, int] | None:
        return self.sockets.server.node_for(value_range.key)

    async def _fetch(self, value_range: ValueRange) -> bytes:
        """Read one range through redis-py, and raise if its value is missing or too short."""
        data: bytes | None = await self.sockets.server.command(
            *socket_client.read_command(value_range)
        )
        if data is None or len(data) != value_range.nbytes:  # a range of a missing key is empty
            raise await self.explain_loss()
        return data


class RedisDriver(BufferingDriver, RecordKeepingDriver, ScanningDriver):
    """Moves objects to and from Redis. docs/stores.md describes the keyword arguments."""

    request_nbytes = 8 << 20
    counts_requests = True
    takes_lists = True
    fences_commits = True

    def __init__(
        self,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        ca_file: FilePath | None = None,
        client_cert_file: FilePath | None = None,
        client_key_file: FilePath | None = None,
        server_name: str | None = None,
        concurrency: int = 16,
        in_place: bool = True,
        chunk_nbytes: Size = _DEFAULT_CHUNK_NBYTES,
        ttl: float | None = None,
        grace: float = 300,
        lease: float = 300,
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        self._timeout = checked_seconds("timeout", timeout)
        self._chunk_nbytes = checked_size("chunk_nbytes", chunk_nbytes)
        if self._chunk_nbytes > _MAX_VALUE_NBYTES:
            raise ValueError("chunk_nbytes must be at most 512 MiB")
        self._lifetimes = Lifetimes(
            lease=_milliseconds("lease", lease),
            grace=0 if grace == 0 else _milliseconds("grace", grace),
            ttl=0 if ttl is None else _milliseconds("ttl", ttl),
        )
        self._tls_options = TlsOptions(ca_file, client_cert_file, client_key_file, server_name)
        self._tls: TlsContext | None = None
        if self._tls_options.names_files:  # an unusable file is reported at once
            self._tls = self._tls_options.context()
        check_flags(in_place=in_place)
        self._in_place = in_place
        self._pool = ConnectionPool(self._timeout)
        self._servers: dict[ConnectionInfo, Server] = {}
        self._loop = LoopThread()

    def _locate(self, url: str) -> tuple[Server, str]:
        """Return the server that a URL names, and the object's name on it."""
        info, name = layout.parse_url(url)
        if info not in self._servers:
            self._servers[info] = Server(info, self._loop, self._timeout, self._tls_options)
        return self._servers[info], name

    async def _socket_client(self, server: Server) -> SocketClient:
        uses_tls = server.info.uses_tls
        if uses_tls and not self._tls:
            self._tls = await self._pool.workers.run(self._tls_options.context)
        pool = self._pool if self._in_place else None
        return SocketClient(server, pool, self._tls if uses_tls else None)

    async def _writer(self, server: Server, name: str, commit: Commit) -> ObjectWriter:
        return ObjectWriter(
            await self._socket_client(server), name, self._chunk_nbytes, self._lifetimes, commit
        )

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[RedisSource]:
        server, name = self._locate(url)
        if name.endswith("/"):
            raise IsFolderError()
        value = await server.command("GET", layout.head_key(name))
        if value is not None:
            head = Head.decode(value)
            explain = partial(_explain_chunk_loss, server, name, value)
            create_source = partial(
                RedisSource, head.size, head.generation, partial(head.value_ranges, name), explain
            )
        elif found := await _find_tensorizer_file(server, name):
            create_source = partial(
                RedisSource, found.size, None, found.value_ranges, _explain_tensorizer_loss
            )
        else:
            raise NotFoundError("not found: Redis has no object of this name")
        yield create_source(await self._socket_client(server))

    def sibling(self, url: str, name: str) -> str:
        """Return the URL of `name` beside `url`. The query is kept: it selects the database."""
        query = urlsplit(url).query
        return urls.sibling(url, name) + (f"?{query}" if query else "")

    async def scan_folder(self, folder_url: str) -> list[str]:
        # A URL must have a name, even at the top of the server.
        server, name = self._locate(self.sibling(folder_url, "x"))
        ends = await _scan(server, layout.head_key(name.removesuffix("x")))
        return [unquote(end) for end in ends if ":" not in end and "/" not in end]

    async def remove_unpublished(self, url: str) -> None:
        server, name = self._locate(url)
        prefix = f"{layout.head_key(name)}:"
        chunks = [end for end in await _scan(server, prefix) if _CHUNK_KEY_END.fullmatch(end)]
        if chunks and not await server.command("EXISTS", layout.head_key(name)):
            await server.commands(("UNLINK", prefix + end) for end in chunks)

    def records(self, url: str, request: Request) -> Records:
        async def request_of_primary(attempt: Callable[[], Awaitable[Any]]) -> Any:
            with _replica_as_access_error():
                return await request(attempt)

        server, name = self._locate(url)
        return Table(server, layout.records_key(name), request_of_primary, self._lifetimes.ttl)

    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        nbytes = (MAX_CONCURRENT_SETS + 2) * self._chunk_nbytes
        return nbytes if size is None else min(nbytes, 2 * size)

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[Buffers],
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
        writer = await self._writer(server, name, track(url))
        with _replica_as_access_error():
            await writer.save(chunks, overwrite=overwrite, if_version=if_version)

    async def delete(self, url: str) -> None:
        writer = await self._writer(*self._locate(url), Commit(url))
        with _replica_as_access_error():
            await writer.delete()

    async def aclose(self) -> None:
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(closing(self._loop))
            cleanup.enter_context(closing(self._pool))
            await run_all(server.aclose() for server in self._servers.values())


async def _scan(server: Server, prefix: str) -> set[str]:
    """Return the rest of each key that starts with `prefix`, which is escaped and so is no glob."""

    async def scan(client: Any) -> set[str]:
        keys = client.scan_iter(f"{prefix}*", count=10_000)
        return {key.decode(errors="replace").removeprefix(prefix) async for key in keys}

    return await server.with_client(scan)


@contextmanager
def _replica_as_access_error() -> Iterator[None]:
    """If the retries found no primary, the URL names a replica and not a server in failover."""
    try:
        yield
    except ReplicaError:
        raise AccessError("access denied: this is a read-only replica; name the primary") from None


async def _explain_chunk_loss(server: Server, name: str, opened_head: bytes) -> AiotensorError:
    """Return the error for a missing chunk. `opened_head` is the head that the reader opened."""
    if await server.command("GET", layout.head_key(name)) != opened_head:
        return SourceChangedError(
            "the object was replaced or removed, and its grace period is over"
        )
    return IntegrityError("a chunk of the object is missing or cut; Redis may have evicted it")


async def _find_tensorizer_file(server: Server, name: str) -> tensorizer.TensorizerFile | None:
    with suppress(AccessError):  # the user may be restricted to the keys aiotensor:*
        return await tensorizer.TensorizerFile.find(server, name)
    return None


async def _explain_tensorizer_loss() -> AiotensorError:
    return tensorizer.missing_key_error()
