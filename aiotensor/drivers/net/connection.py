"""One TCP connection, used by one worker thread at a time.

All of its work happens in that thread, connecting included, because every system call on the event
loop would cost the loop a wait for the GIL. To cancel, the loop shuts the socket down, which ends
whatever call the thread is blocked in.
"""

import copy
import fcntl
import io
import math
import os
import select
import socket
import ssl
import struct
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar, TypeVarTuple

from aiotensor.core.errors import TransportError
from aiotensor.drivers.net.streams import WAKE_SECONDS, Stream, TcpStream, TlsContext

T = TypeVar("T")
Args = TypeVarTuple("Args")

_READER_BUFFER_NBYTES = 4096  # for the lines that come before a body
_NEXT_ADDRESS_SECONDS = 0.25  # the head start that RFC 8305 gives each address of a host
_WAKE_TIMEVAL = struct.pack("ll", 0, int(WAKE_SECONDS * 1e6))


@dataclass(frozen=True)
class Endpoint:
    """Where a connection leads. Connections to equal endpoints are interchangeable."""

    host: str
    port: int
    tls: TlsContext | None = None
    login: Hashable = None
    """Keeps apart the connections that have logged in differently."""


def network_error(error: BaseException, *, nbytes_done: int = 0) -> TransportError:
    """Translate a socket's error. All but a rejected certificate are worth a retry."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return TransportError(f"the server's certificate was rejected: {error.verify_message}")
    if isinstance(error, TimeoutError):
        cause = "no progress within the timeout"
    else:
        cause = f"the connection failed: {getattr(error, 'strerror', None) or type(error).__name__}"
    return TransportError(cause, retryable=True, nbytes_done=nbytes_done)


def undelivered_nbytes(fd: int) -> int:
    """Return how many bytes were sent on a socket that its peer has not acknowledged yet.

    The kernel accepts megabytes at once, which a slow link may need longer than the timeout to
    deliver. Only this figure shows that they are moving. It is 0 on systems that do not tell.
    """
    try:
        return int(struct.unpack("i", fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)))[0])
    except (OSError, ValueError):  # ValueError: the socket has been closed
        return 0


class Connection:
    """A connection to one endpoint. Every method blocks, except `interrupt` and `close`."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.failure: OSError | None = None
        """Why the connection broke or was interrupted. Every later call raises this."""
        self.is_new = True
        """True until the first borrower returns the connection, so that it logs in."""
        self.reusable = False
        """Set by the borrower once it has read a response to its end."""
        self._timeout = timeout
        self._stream: Stream | None = None
        self._replacing = threading.Lock()  # so that `interrupt` never meets a closed descriptor

    def connect(self, addresses: Sequence[Any]) -> None:
        """Connect to one of `addresses`, from `getaddrinfo`, unless still connected."""
        if self._stream and not _has_input(self._stream.socket):
            return
        self.close()  # an idle connection with input was closed by the server
        try:
            connected = self._dial(addresses)
            with self._replacing:
                self._stream = TcpStream(connected)
                connected.setblocking(True)
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _WAKE_TIMEVAL)
                connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _WAKE_TIMEVAL)
                if self.endpoint.tls:
                    self._stream = self.endpoint.tls.wrap(connected, self.endpoint.host)
            self._until_progress(self._stream.handshake)
        except OSError as error:
            raise network_error(error) from error
        self.is_new = True

    def _dial(self, addresses: Sequence[Any]) -> socket.socket:
        """Try the addresses with staggered starts, and return the first socket that connects."""
        untried = _alternate_families(addresses)
        attempts: dict[int, socket.socket] = {}
        poll, next_start = select.poll(), 0.0
        deadline = time.monotonic() + self._timeout
        error: OSError = ConnectionError()
        try:
            while untried or attempts:
                self._check_alive(deadline)
                if untried and (not attempts or time.monotonic() >= next_start):
                    try:
                        attempt = _start_connecting(untried.popleft())
                    except OSError as refused:
                        error = refused
                        continue
                    attempts[attempt.fileno()] = attempt
                    poll.register(attempt, select.POLLOUT)
                    next_start = time.monotonic() + _NEXT_ADDRESS_SECONDS
                for fd, _ in poll.poll(WAKE_SECONDS * 1000 / 2):
                    poll.unregister(fd)
                    if not (number := attempts[fd].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                        return attempts.pop(fd)
                    attempts.pop(fd).close()
                    error = OSError(number, os.strerror(number))
            raise error
        finally:
            del error  # its traceback would tie the caller's buffers into a reference cycle
            for attempt in attempts.values():
                attempt.close()

    def send(self, *messages: bytes | memoryview) -> None:
        """Send all of the messages, in order."""
        assert self._stream
        for message in messages:
            rest = memoryview(message)
            while rest:
                rest = rest[self._until_progress(self._stream.send, rest) :]
        self._until_progress(self._stream.flush)

    def receive_some(self, buffer: memoryview) -> int:
        """Receive at least one byte, and return the count. Zero means the end of the stream."""
        assert self._stream
        return self._until_progress(self._stream.receive_some, buffer)

    def receive_all(self, buffers: Sequence[memoryview]) -> int:
        """Like `receive_some`, for a response that is known to be long enough to fill the buffers.

        This usually fills them, but returns early when the bytes are slow to come.
        """
        assert self._stream
        return self._until_progress(self._stream.receive_all, buffers)

    def reader(self) -> io.BufferedReader:
        """Return a file for one response. After a short read, raise `early_close_error()`."""
        return io.BufferedReader(_RawReader(self), _READER_BUFFER_NBYTES)

    def early_close_error(self, nbytes_done: int = 0) -> TransportError:
        """Return the error for a response that ended early."""
        closed = ConnectionError(0, "the server closed it early")
        return network_error(self.failure or closed, nbytes_done=nbytes_done)

    def _until_progress(self, call: Callable[[*Args], T], *args: *Args) -> T:
        """Repeat a call until it returns, or until no byte has moved for the timeout."""
        assert self._stream
        deadline = time.monotonic() + self._timeout
        undelivered = 0
        self._check_alive(math.inf)
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                pass
            before, undelivered = undelivered, undelivered_nbytes(self._stream.socket.fileno())
            if undelivered != before:
                deadline = time.monotonic() + self._timeout
            self._check_alive(deadline)

    def _check_alive(self, deadline: float) -> None:
        if self.failure:
            # A copy, because a traceback would tie the caller's buffers into a reference cycle.
            raise copy.copy(self.failure)
        if time.monotonic() >= deadline:
            raise TimeoutError

    def interrupt(self) -> None:
        """Make the thread that is using this connection fail at once. Called from the loop."""
        self.failure = ConnectionAbortedError()
        with self._replacing, suppress(OSError):
            if self._stream:
                # `SSLSocket.shutdown` would discard the TLS state that the thread is using.
                socket.socket.shutdown(self._stream.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        with self._replacing:
            stream, self._stream = self._stream, None
        if stream:
            stream.close()


class _RawReader(io.RawIOBase):
    """A raw stream that reports a failure as its end, and records it in `Connection.failure`.

    If it raised, `BufferedReader` would lose the count of the bytes that it had already received.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # `BufferedReader` passes a larger buffer than its own only when asked for that many bytes.
        try:
            if len(buffer) > _READER_BUFFER_NBYTES:
                return self._connection.receive_all([buffer])
            return self._connection.receive_some(buffer)
        except OSError as error:
            self._connection.failure = error.with_traceback(None)
            return 0


def _has_input(connected: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connected, select.POLLIN)
    return bool(poll.poll(0))


def _alternate_families(addresses: Sequence[Any]) -> deque[Any]:
    """Interleave IPv6 and IPv4, so that a broken family delays a connection only once."""
    first = [address for address in addresses if address[0] == addresses[0][0]]
    others = [address for address in addresses if address[0] != addresses[0][0]]
    return deque(address for pair in zip_longest(first, others) for address in pair if address)


def _start_connecting(address: Any) -> socket.socket:
    family, kind, protocol, _, destination = address
    attempt = socket.socket(family, kind, protocol)
    try:
        attempt.setblocking(False)
        with suppress(BlockingIOError):
            attempt.connect(destination)
    except BaseException:
        attempt.close()
        raise
    return attempt
