"""Pooled blocking sockets, for receiving bulk bytes in place on several threads.

One event loop tops out below what the network gives, and its protocols copy. So the loop only
connects; each exchange runs in a thread, and cancelling it shuts the socket down, which ends
any call that the thread is blocked in.

A slow link needs dozens of connections, but on a fast one their threads would all want a core at
once, and one that is set aside while it holds the GIL stalls the loop. So threads take turns, one
per core, and give theirs up while they wait for the network. Turns go round the objects being
read, so a small load does not queue behind all the connections of a large one.
"""

import asyncio
import io
import os
import select
import socket
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import aiohappyeyeballs

from aiotensor.core.errors import TransportError
from aiotensor.core.threads import FairSemaphore, ThreadPool, available_cores
from aiotensor.drivers import scope

T = TypeVar("T")
Args = TypeVarTuple("Args")

_CONNECTIONS_PER_ENDPOINT = 64
_IDLE_CONNECTIONS = 128
_THREADS = 512
_SMALL_READ_NBYTES = 32 << 10
_WAKE_AT_NBYTES = 4 << 20
_WAKE_AFTER_MILLISECONDS = 20
_LONGEST_POLL_MILLISECONDS = (1 << 31) - 1


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: ssl.SSLContext | None = None
    session: Hashable = None
    """Keeps apart connections that were greeted differently, such as by another user."""


def tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file and os.fspath(ca_file))
    except OSError as error:
        raise ValueError(f"ca_file {ca_file!r} cannot be used: {error}") from None


def network_error(error: BaseException, *, nbytes_done: int = 0) -> TransportError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return TransportError(f"the server's certificate was rejected: {error.verify_message}")
    if isinstance(error, TimeoutError):
        cause = "no progress within the timeout"
    else:
        cause = f"the connection failed: {getattr(error, 'strerror', None) or type(error).__name__}"
    return TransportError(cause, retryable=True, nbytes_done=nbytes_done)


class _Inbound(io.RawIOBase):
    """Reports a failure as the end of the stream: a buffered reader would lose its count."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._connection.receive_some(buffer)
        except OSError as error:
            self._connection.failure = error.with_traceback(None)
            return 0


class Connection:
    """All but `run` and `is_quiet` block, and are for the functions given to `run`."""

    def __init__(self, connected: socket.socket, pool: "ConnectionPool") -> None:
        self.socket = connected
        self.failure: OSError | None = None
        self.is_new = True
        self.reusable = False
        """Set by the borrower once a reply has been read to its end."""
        self._pool = pool
        self._owner = ""

    async def run(self, exchange: Callable[[*Args], T], *args: *Args) -> T:
        """Call `exchange`, which may block on this connection, in a thread."""
        self._owner = scope.current().url
        job = partial(self._in_turn, exchange, *args)
        return await self._pool.workers.run(job, interrupt=self._interrupt)

    def _in_turn(self, exchange: Callable[[*Args], T], *args: *Args) -> T:
        with self._pool.turns.held(self._owner):
            return exchange(*args)

    def shake_hands(self) -> None:
        assert isinstance(self.socket, ssl.SSLSocket)
        self._when_ready(select.POLLIN, self.socket.do_handshake)

    def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(select.POLLOUT, self.socket.send, rest) :]

    def receive_some(self, buffer: memoryview) -> int:
        nbytes = self._when_ready(select.POLLIN, self.socket.recv_into, buffer, due=len(buffer))
        if nbytes and isinstance(self.socket, ssl.SSLSocket):
            return self._add_records(self.socket.read, buffer, nbytes)
        return nbytes

    def _add_records(self, read: Callable[..., Any], buffer: memoryview, done: int) -> int:
        """TLS gives 16 KiB a call, so all that has arrived is taken in one tight loop."""
        wanted = len(buffer)
        try:
            while done < wanted and not self.failure and (got := read(wanted, buffer[done:])):
                done += got
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            self.failure = error.with_traceback(None)  # for the next call, after these bytes
        return done

    def _when_ready(self, event: int, call: Callable[[*Args], T], *args: *Args, due: int = 0) -> T:
        while self.failure is None:
            try:
                return call(*args)
            except BlockingIOError:
                self._wait(event, due)
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN, due)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT, 0)
        raise self.failure

    def _wait(self, event: int, due_nbytes: int) -> None:
        poll = select.poll()
        poll.register(self.socket, event)
        self._pool.turns.give_back()
        try:
            # Waking for every few packets costs more than receiving them.
            if (enough := min(due_nbytes - _SMALL_READ_NBYTES, _WAKE_AT_NBYTES)) > 0:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, enough)
                poll.poll(_WAKE_AFTER_MILLISECONDS)
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            if not poll.poll(min(self._pool.timeout * 1000, _LONGEST_POLL_MILLISECONDS)):
                raise TimeoutError
        finally:
            self._pool.turns.take(self._owner)

    def reader(self) -> io.BufferedReader:
        """For one reply. Large reads bypass its buffer; short ones mean `cut_short`."""
        return io.BufferedReader(_Inbound(self), buffer_size=4096)

    def cut_short(self, nbytes_done: int = 0) -> TransportError:
        closed = ConnectionError(0, "the server closed it early")
        return network_error(self.failure or closed, nbytes_done=nbytes_done)

    def _interrupt(self) -> None:
        # Also stops the reading of what has already arrived, which a shutdown does not.
        self.failure = ConnectionAbortedError()
        with suppress(OSError):
            # The base class, as SSLSocket.shutdown would take its state from under the thread.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def is_quiet(self) -> bool:
        """An idle connection that has something to read was closed by the server."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return not poll.poll(0)


class ConnectionPool:
    def __init__(self, timeout: float) -> None:
        self.workers = ThreadPool("socket", _THREADS)
        self.timeout = timeout
        self.turns = FairSemaphore(available_cores())
        self._idle: list[tuple[Endpoint, Connection]] = []
        self._slots: defaultdict[Endpoint, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTIONS_PER_ENDPOINT)
        )

    @asynccontextmanager
    async def borrow(self, endpoint: Endpoint) -> AsyncIterator[Connection]:
        async with self._slots[endpoint]:
            connection = self._take_idle(endpoint) or await self._connect(endpoint)
            connection.reusable = False
            try:
                yield connection
            finally:
                connection.is_new = False
                if connection.reusable and not connection.failure:
                    self._idle.append((endpoint, connection))
                    if len(self._idle) > _IDLE_CONNECTIONS:
                        self._idle.pop(0)[1].socket.close()
                else:
                    connection.socket.close()

    def _take_idle(self, endpoint: Endpoint) -> Connection | None:
        for position in reversed(range(len(self._idle))):
            if self._idle[position][0] == endpoint:
                _, connection = self._idle.pop(position)
                if connection.is_quiet():
                    return connection
                connection.socket.close()
        return None

    async def _connect(self, endpoint: Endpoint) -> Connection:
        try:
            async with asyncio.timeout(self.timeout):
                addresses = await _look_up(endpoint)
                plain = await aiohappyeyeballs.start_connection(
                    addresses, happy_eyeballs_delay=0.25
                )
        except OSError as error:
            raise network_error(error) from error
        connection = Connection(plain, self)
        try:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.tls:
                connection.socket = endpoint.tls.wrap_socket(
                    plain, server_hostname=endpoint.host, do_handshake_on_connect=False
                )
                await connection.run(connection.shake_hands)
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, OSError):
                raise network_error(error) from error
            raise
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].socket.close()
        self.workers.shutdown()


async def _look_up(endpoint: Endpoint) -> list[Any]:
    place = (endpoint.host, endpoint.port)
    with suppress(socket.gaierror):  # an address needs no resolver thread
        return socket.getaddrinfo(*place, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    return await asyncio.get_running_loop().getaddrinfo(*place, type=socket.SOCK_STREAM)
