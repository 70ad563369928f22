"""The default HTTP client, which moves a body straight to or from the caller's buffer.

Requests run in worker threads, on the pooled connections of `drivers.net`. The standard
library's `http.client` formats and parses the messages.
"""

import http.client
import io
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import SplitResult

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.response import BodySink, check_body_length
from aiotensor.drivers.net.connection import Connection, Endpoint, network_error
from aiotensor.drivers.net.pool import ConnectionPool
from aiotensor.drivers.net.streams import TlsContext

_MAX_INTERIM_RESPONSES = 16  # otherwise endless 1xx responses could keep a request alive


class _SocketAdapter:
    """The few socket methods that `http.client` calls. `close` leaves the connection open."""

    def __init__(self, connection: Connection) -> None:
        self.sendall = connection.send
        self._connection = connection

    def makefile(self, mode: str) -> io.BufferedReader:
        return self._connection.reader()

    def close(self) -> None:
        pass


class _SocketResponse:
    """A response on a pooled connection. It implements the `Response` protocol."""

    def __init__(
        self,
        pool: ConnectionPool,
        connection: Connection,
        method: str,
        url: SplitResult,
        headers: Mapping[str, str],
        body: memoryview | None,
    ) -> None:
        """Send the request and wait for the status and headers. Runs in a worker thread."""
        self._pool = pool
        self._connection = connection
        client = http.client.HTTPConnection(url.hostname or "")
        client.sock = _SocketAdapter(connection)
        request_target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        # Signatures cover the host without its default port.
        host = url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")
        self._send_error: OSError | None = None
        try:
            client.request(method, request_target, headers={"Host": host, **headers})
            if body:
                self._send_body(body)
            self._raw = client.getresponse()
            for _ in range(_MAX_INTERIM_RESPONSES):  # http.client skips only the status 100
                if self._raw.status in (102, 103):
                    self._raw.headers = None  # type: ignore[assignment]
                    self._raw.begin()
        except (OSError, http.client.HTTPException) as error:
            raise network_error(self._send_error or connection.failure or error) from None
        if connection.failure:
            raise connection.early_close_error()
        self.status = self._raw.status
        if self._send_error and self.status < 300:  # the server cannot have received everything
            raise network_error(self._send_error)
        self.headers: Mapping[str, str] = {
            name.lower(): value for name, value in self._raw.getheaders()
        }
        length = self.headers.get("content-length", "").strip()
        has_length = length.isdecimal() and "transfer-encoding" not in self.headers
        has_body = method != "HEAD" and self.status != 204
        self._remaining = int(length) if has_length and has_body else None
        """The bytes of the body still to come, if Content-Length tells."""

    def _send_body(self, body: memoryview) -> None:
        """Send the body. If the server hangs up meanwhile, its response may still tell why."""
        try:
            self._connection.send(body)
        except TimeoutError:
            raise
        except OSError as error:
            self._send_error = error.with_traceback(None)

    async def read_into(self, buffer: memoryview) -> int:
        return await self._pool.run(self._connection, self.receive, buffer)

    def receive(self, buffer: memoryview) -> int:
        """The blocking form of `read_into`. Marks the connection reusable at the body's end."""
        try:
            nbytes = self._raw.readinto(buffer)
        except http.client.IncompleteRead as error:
            raise self._connection.early_close_error(len(error.partial)) from None
        except (http.client.HTTPException, ValueError):
            raise TransportError("the server's chunked body is malformed", retryable=True) from None
        if self._remaining is not None:
            self._remaining -= nbytes
        if nbytes < len(buffer) and (self._remaining or self._connection.failure):
            raise self._connection.early_close_error(nbytes)
        keeps_alive = self.headers.get("connection", "").lower() != "close"
        is_http_1_1 = self._raw.version == 11
        if self._raw.isclosed() and is_http_1_1 and keeps_alive and not self._send_error:
            self._connection.reusable = True
        return nbytes


def _exchange(
    pool: ConnectionPool,
    connection: Connection,
    method: str,
    url: SplitResult,
    headers: Mapping[str, str],
    body: memoryview | None,
    sink: BodySink | None,
) -> _SocketResponse:
    """Send a request, and receive its body if `sink` has a buffer for it. Runs in a worker."""
    response = _SocketResponse(pool, connection, method, url, headers, body)
    if sink and (buffer := sink.buffer_for(response)):
        nbytes = response.receive(buffer)
        # One more read consumes the terminator of a chunked body, which frees the connection.
        excess = response.receive(memoryview(bytearray(1)))
        check_body_length(nbytes, buffer, excess)
        sink.nbytes = nbytes
        sink.on_filled(nbytes)
    return response


@asynccontextmanager
async def send(
    pool: ConnectionPool,
    method: str,
    url: SplitResult,
    headers: Mapping[str, str],
    body: memoryview | None,
    sink: BodySink | None,
    tls: TlsContext | None,
) -> AsyncIterator[_SocketResponse]:
    """Send one request. The connection stays borrowed until the context exits."""
    endpoint = Endpoint(url.hostname or "", url.port or (443 if tls else 80), tls)
    async with pool.borrow(endpoint) as connection:
        yield await pool.start(
            connection, _exchange, pool, connection, method, url, headers, body, sink
        )
