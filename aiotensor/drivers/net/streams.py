"""The ways in which bytes cross a connected socket: bare, or through one of two TLS libraries."""

import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Protocol

from aiotensor.drivers.net import openssl

FilePath = str | os.PathLike[str]

WAKE_SECONDS = 0.1
"""How long one blocking call waits. Its caller then checks the real timeout, and calls again."""


class Stream(Protocol):
    """Blocking input and output on a socket whose send and receive timeouts are set.

    A call that times out before it moves a byte raises `BlockingIOError`, and may be repeated with
    the same arguments. Any other `OSError` means that the connection is broken.
    """

    @property
    def socket(self) -> socket.socket: ...

    def handshake(self) -> None: ...

    def receive_some(self, buffer: memoryview) -> int:
        """Wait for at least one byte and return the count. Zero means the end of the stream."""

    def receive_all(self, buffers: Sequence[memoryview]) -> int:
        """Like `receive_some`, but try to fill the buffers, in order, before returning."""

    def send(self, data: memoryview) -> int:
        """Send as much as possible and return the count. The last bytes may wait for `flush`."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class TcpStream:
    """A `Stream` without encryption."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    def handshake(self) -> None:
        pass

    def receive_some(self, buffer: memoryview) -> int:
        return self.socket.recv_into(buffer)

    def receive_all(self, buffers: Sequence[memoryview]) -> int:
        return self.socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]

    def send(self, data: memoryview) -> int:
        return self.socket.send(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.socket.close()


class TlsContext(Protocol):
    """Decides which servers are trusted, and starts TLS on connected sockets."""

    def wrap(self, connected: socket.socket, host: str) -> Stream: ...


def tls_context(
    ca_file: FilePath | None, cert_file: FilePath | None = None, key_file: FilePath | None = None
) -> TlsContext:
    """Return a context that trusts only `ca_file`, or by default what Python's `ssl` trusts.

    `cert_file` is a client certificate. Its key is in `key_file`, or else in the same file.

    Parsing the system's certificates takes tens of milliseconds, so contexts are kept until their
    files change. This blocks, and belongs in a worker thread.
    """
    defaults = ssl.get_default_verify_paths()
    # SSL_CERT_DIR may list several folders. OpenSSL searches them all, but `capath` is then None.
    folders = os.environ.get(defaults.openssl_capath_env) or defaults.capath
    file, folder = (os.fspath(ca_file), None) if ca_file else (defaults.cafile, folders)
    identity = (os.fspath(cert_file), os.fspath(key_file or cert_file)) if cert_file else None
    try:
        stamps = tuple(_stamp(path) for path in (file, *(identity or ())) if path)
        return _load_context(file, folder, identity, stamps, openssl.find_library())
    except OSError as error:
        what = f"ca_file {ca_file!r}" if ca_file else f"the system's certificates in {file!r}"
        if identity:
            what += f", or the client certificate {identity[0]!r} with its unencrypted key,"
        raise ValueError(f"{what} cannot be used: {error.strerror or error}") from None


def _stamp(path: str) -> object:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=8)
def _load_context(
    file: str | None,
    folder: str | None,
    identity: tuple[str, str] | None,
    stamps: object,
    library: openssl.Library | None,
) -> TlsContext:
    if library:
        return openssl.Context(library, file, folder, identity)
    context = ssl.create_default_context(cafile=file, capath=folder)
    if identity:
        context.load_cert_chain(*identity, password="")  # with none, OpenSSL asks the terminal
    return _StdlibContext(context)


class _StdlibContext:
    """TLS through Python's `ssl` module, for systems where OpenSSL 3 cannot be called directly."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context

    def wrap(self, connected: socket.socket, host: str) -> Stream:
        return _StdlibStream(
            self._context.wrap_socket(
                connected, server_hostname=host, do_handshake_on_connect=False
            )
        )


class _StdlibStream(TcpStream):
    """A stream that moves one TLS record per call. It is slow if other threads hold the GIL."""

    socket: ssl.SSLSocket

    def __init__(self, wrapped: ssl.SSLSocket) -> None:
        super().__init__(wrapped)
        wrapped.settimeout(WAKE_SECONDS)  # `ssl` ignores the socket's own timeouts

    def handshake(self) -> None:
        with _timeout_as_blocking():
            self.socket.do_handshake()

    def receive_some(self, buffer: memoryview) -> int:
        with _timeout_as_blocking():
            return self.socket.recv_into(buffer)

    def receive_all(self, buffers: Sequence[memoryview]) -> int:
        return self.receive_some(buffers[0])

    def send(self, data: memoryview) -> int:
        with _timeout_as_blocking():
            return self.socket.send(data)


@contextmanager
def _timeout_as_blocking() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        if error.errno:  # from the kernel: the connection is dead
            raise
        raise BlockingIOError from None
