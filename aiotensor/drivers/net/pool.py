"""Keeps connections for reuse, and runs their blocking calls in threads."""

import asyncio
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, TypeVar, TypeVarTuple

from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.net.connection import Connection, Endpoint, network_error

T = TypeVar("T")
Args = TypeVarTuple("Args")

_CONNECTIONS_PER_ENDPOINT = 64
_MAX_IDLE_CONNECTIONS = 128
_MAX_THREADS = 512
_ADDRESS_SECONDS = 1.0  # long enough for the connections of one load to share a DNS look-up


class ConnectionPool:
    """One driver's connections. Used only on the event loop."""

    def __init__(self, timeout: float) -> None:
        self.workers = ThreadPool("socket", _MAX_THREADS, shared=True)
        self._timeout = timeout
        self._idle: list[Connection] = []
        self._slots: defaultdict[Endpoint, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTIONS_PER_ENDPOINT)
        )
        self._addresses: dict[Endpoint, tuple[float, list[Any]]] = {}
        self._looking_up: defaultdict[Endpoint, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def borrow(self, endpoint: Endpoint) -> AsyncIterator[Connection]:
        """Lend a connection for one request. Start the request with `start`."""
        async with self._slots[endpoint]:
            connection = self._take_idle(endpoint) or Connection(endpoint, self._timeout)
            connection.reusable = False
            try:
                yield connection
            finally:
                connection.is_new = False
                if connection.reusable and not connection.failure:
                    self._idle.append(connection)
                    if len(self._idle) > _MAX_IDLE_CONNECTIONS:
                        self._idle.pop(0).close()
                else:
                    connection.close()

    def _take_idle(self, endpoint: Endpoint) -> Connection | None:
        for position in reversed(range(len(self._idle))):
            if self._idle[position].endpoint == endpoint:
                return self._idle.pop(position)
        return None

    async def start(self, connection: Connection, send: Callable[[*Args], T], *args: *Args) -> T:
        """Connect if necessary, and then call `send`. Both happen in one job in a worker thread."""
        addresses = await self._look_up(connection.endpoint)
        return await self.run(connection, _connect_and_call, connection, addresses, send, *args)

    async def run(self, connection: Connection, call: Callable[[*Args], T], *args: *Args) -> T:
        """Call a function that blocks on `connection`, in a thread. Cancelling interrupts it."""
        return await self.workers.run(call, *args, interrupt=connection.interrupt)

    async def _look_up(self, endpoint: Endpoint) -> list[Any]:
        if numeric := _parse_address(endpoint.host, endpoint.port):
            return numeric
        async with self._looking_up[endpoint]:
            expiry, addresses = self._addresses.get(endpoint, (0.0, []))
            if time.monotonic() >= expiry:
                try:
                    async with asyncio.timeout(self._timeout):
                        addresses = await asyncio.get_running_loop().getaddrinfo(
                            endpoint.host, endpoint.port, type=socket.SOCK_STREAM
                        )
                except OSError as error:
                    raise network_error(error) from error
                self._addresses[endpoint] = time.monotonic() + _ADDRESS_SECONDS, addresses
        return addresses

    def close(self) -> None:
        # Each close gives up the GIL. On several threads, the waits to get it back overlap.
        wait([self.workers.submit(connection.close) for connection in self._idle])
        self._idle.clear()
        self.workers.shutdown()


def _connect_and_call(
    connection: Connection, addresses: list[Any], call: Callable[[*Args], T], *args: *Args
) -> T:
    connection.connect(addresses)
    return call(*args)


@lru_cache(maxsize=256)
def _parse_address(host: str, port: int) -> list[Any] | None:
    """Return what `getaddrinfo` would for an IP address, which needs no resolver; else None."""
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        return None
