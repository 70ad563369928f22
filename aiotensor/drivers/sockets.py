"""A pool of sockets that worker threads use to receive large bodies straight into a buffer.

A single event loop cannot keep up with a fast network, and asyncio's protocols copy every byte. The
loop therefore only opens connections. Each exchange (a request and its response) runs in a worker
thread, which blocks in `poll` while it waits. Cancelling an exchange shuts its socket down, which
wakes the thread.

A slow link needs dozens of connections, and so dozens of threads. On a fast link all of those
threads would want a core at once, and a thread that is preempted while it holds the GIL stalls the
event loop. So a thread must hold one of the pool's CPU slots, one per core, and it releases the
slot while it waits for the network. Slots are granted round-robin among the objects being read, so
that a small load does not queue behind all the connections of a large one.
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
_MAX_IDLE_CONNECTIONS = 128
_MAX_THREADS = 512
# A thread that expects many bytes asks the kernel not to wake it until most of them have arrived
# (SO_RCVLOWAT): all but the margin, up to the maximum. After a short wait, any byte wakes it.
_LOW_WATER_MARGIN_NBYTES = 32 << 10
_MAX_LOW_WATER_NBYTES = 4 << 20
_LOW_WATER_WAIT_MILLISECONDS = 20
_MAX_POLL_MILLISECONDS = (1 << 31) - 1  # poll takes a C int


@dataclass(frozen=True)
class Endpoint:
    """Where a connection leads. Only requests to equal endpoints share connections."""

    host: str
    port: int
    tls: ssl.SSLContext | None = None
    session: Hashable = None
    """Separates connections with different state on the server, such as the logged-in user."""


def tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Create a client TLS context that trusts `ca_file`, or by default the system's CAs."""
    try:
        return ssl.create_default_context(cafile=ca_file and os.fspath(ca_file))
    except OSError as error:
        raise ValueError(f"ca_file {ca_file!r} cannot be used: {error}") from None


def network_error(error: BaseException, *, nbytes_done: int = 0) -> TransportError:
    """Translate a network failure. It is retryable unless a certificate was rejected."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return TransportError(f"the server's certificate was rejected: {error.verify_message}")
    if isinstance(error, TimeoutError):
        cause = "no progress within the timeout"
    else:
        cause = f"the connection failed: {getattr(error, 'strerror', None) or type(error).__name__}"
    return TransportError(cause, retryable=True, nbytes_done=nbytes_done)


class _RawReader(io.RawIOBase):
    """A connection as a raw stream, for `io.BufferedReader` to wrap.

    A failure is stored in `Connection.failure` and reported as the end of the stream. If it were
    raised, the buffered reader would lose the count of the bytes that it had already delivered.
    """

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
    """One pooled socket, with blocking methods for use in a worker thread.

    The event loop calls `run` and `is_quiet`. The other methods are for the function passed to
    `run`.
    """

    def __init__(self, connected: socket.socket, pool: "ConnectionPool") -> None:
        self.socket = connected
        self.failure: OSError | None = None
        """The error that broke the connection. Every later send or receive raises it."""
        self.is_new = True
        """True during the first loan, when the borrower may have to log in."""
        self.reusable = False
        """Set by the borrower once a response has been read to its end."""
        self._pool = pool
        self._url = ""
        """The URL being worked on. CPU slots are shared fairly among URLs."""

    async def run(self, exchange: Callable[[*Args], T], *args: *Args) -> T:
        """Call `exchange(*args)` in a worker thread, where it may block on this connection.

        On cancellation the socket is shut down and the thread is awaited, so the caller's buffers
        are never touched after this returns.
        """
        self._url = scope.current().url
        job = partial(self._run_with_cpu_slot, exchange, *args)
        return await self._pool.workers.run(job, interrupt=self._interrupt)

    def _run_with_cpu_slot(self, exchange: Callable[[*Args], T], *args: *Args) -> T:
        with self._pool.cpu_slots.held(self._url):
            return exchange(*args)

    def handshake(self) -> None:
        assert isinstance(self.socket, ssl.SSLSocket)
        self._when_ready(select.POLLIN, self.socket.do_handshake)

    def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(select.POLLOUT, self.socket.send, rest) :]

    def receive_some(self, buffer: memoryview) -> int:
        """Receive at least one byte and return the count, or return 0 at the end of the stream."""
        nbytes = self._when_ready(
            select.POLLIN, self.socket.recv_into, buffer, expected_nbytes=len(buffer)
        )
        if nbytes and isinstance(self.socket, ssl.SSLSocket):
            return self._read_tls_records(self.socket.read, buffer, nbytes)
        return nbytes

    def _read_tls_records(self, read: Callable[..., Any], buffer: memoryview, done: int) -> int:
        """Read the TLS records that have already arrived, and return the new value of `done`.

        A TLS read returns at most one record of 16 KiB, so this loop is kept tight.
        """
        wanted = len(buffer)
        try:
            while done < wanted and not self.failure:
                nbytes = read(wanted, buffer[done:])
                if not nbytes:
                    break
                done += nbytes
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            # The bytes read so far are good, so return them and let the next call raise.
            self.failure = error.with_traceback(None)
        return done

    def _when_ready(
        self, event: int, call: Callable[[*Args], T], *args: *Args, expected_nbytes: int = 0
    ) -> T:
        """Repeat a non-blocking socket call, waiting between attempts, until it succeeds."""
        while self.failure is None:
            try:
                return call(*args)
            except BlockingIOError:
                self._wait(event, expected_nbytes)
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN, expected_nbytes)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT, 0)
        raise self.failure

    def _wait(self, event: int, expected_nbytes: int) -> None:
        """Wait for the socket to be ready, without holding a CPU slot, or raise `TimeoutError`."""
        poll = select.poll()
        poll.register(self.socket, event)
        self._pool.cpu_slots.give_back()
        try:
            # Waking for every few packets costs more than receiving them.
            low_water = min(expected_nbytes - _LOW_WATER_MARGIN_NBYTES, _MAX_LOW_WATER_NBYTES)
            if low_water > 0:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)
                poll.poll(_LOW_WATER_WAIT_MILLISECONDS)
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            if not poll.poll(min(self._pool.timeout * 1000, _MAX_POLL_MILLISECONDS)):
                raise TimeoutError
        finally:
            self._pool.cpu_slots.take(self._url)

    def reader(self) -> io.BufferedReader:
        """Return a reader for one response. Large reads bypass the reader's own buffer.

        The reader does not raise socket errors. After a short read, raise `early_close_error()`.
        """
        return io.BufferedReader(_RawReader(self), buffer_size=4096)

    def early_close_error(self, nbytes_done: int = 0) -> TransportError:
        """Return the error for a response that ended early, with the socket's failure if any."""
        closed = ConnectionError(0, "the server closed it early")
        return network_error(self.failure or closed, nbytes_done=nbytes_done)

    def _interrupt(self) -> None:
        """Make the worker thread stop using the connection. Runs on the event loop."""
        # A shutdown alone would let the thread go on reading the bytes that have already arrived.
        self.failure = ConnectionAbortedError()
        with suppress(OSError):
            # SSLSocket.shutdown would discard the TLS state that the thread is still using.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def is_quiet(self) -> bool:
        """Whether there is nothing to read. A readable idle socket was closed by the server."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return not poll.poll(0)


class ConnectionPool:
    """A driver's connections, and the worker threads that use them.

    `timeout` limits, in seconds, connecting and each wait for the network. It does not limit a
    whole exchange.
    """

    def __init__(self, timeout: float) -> None:
        self.workers = ThreadPool("socket", _MAX_THREADS)
        self.timeout = timeout
        self.cpu_slots = FairSemaphore(available_cores())
        self._idle: list[tuple[Endpoint, Connection]] = []
        self._endpoint_limits: defaultdict[Endpoint, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTIONS_PER_ENDPOINT)
        )

    @asynccontextmanager
    async def borrow(self, endpoint: Endpoint) -> AsyncIterator[Connection]:
        """Lend an idle or new connection. It is closed afterwards unless marked `reusable`."""
        async with self._endpoint_limits[endpoint]:
            connection = self._take_idle(endpoint) or await self._connect(endpoint)
            connection.reusable = False
            try:
                yield connection
            finally:
                connection.is_new = False
                if connection.reusable and not connection.failure:
                    self._idle.append((endpoint, connection))
                    if len(self._idle) > _MAX_IDLE_CONNECTIONS:
                        self._idle.pop(0)[1].socket.close()
                else:
                    connection.socket.close()

    def _take_idle(self, endpoint: Endpoint) -> Connection | None:
        """Take the most recently used connection to `endpoint` that is still open, if any."""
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
                addresses = await _resolve(endpoint)
                tcp_socket = await aiohappyeyeballs.start_connection(
                    addresses, happy_eyeballs_delay=0.25
                )
        except OSError as error:
            raise network_error(error) from error
        connection = Connection(tcp_socket, self)
        try:
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if endpoint.tls:
                connection.socket = endpoint.tls.wrap_socket(
                    tcp_socket, server_hostname=endpoint.host, do_handshake_on_connect=False
                )
                await connection.run(connection.handshake)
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


async def _resolve(endpoint: Endpoint) -> list[Any]:
    address = (endpoint.host, endpoint.port)
    with suppress(socket.gaierror):  # a numeric address needs no resolver thread
        return socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    return await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
