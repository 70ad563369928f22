"""Requests over our own sockets: `http.client` parses, and bodies land in place."""

import http.client
import io
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import SplitResult

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.reply import BodySink, check_landed
from aiotensor.drivers.sockets import Connection, ConnectionPool, Endpoint, network_error

_INTERIM_REPLIES = 16


class _Borrowed:
    """The little of a socket that `http.client` uses, without the right to close it."""

    def __init__(self, connection: Connection) -> None:
        self.sendall = connection.send
        self._connection = connection

    def makefile(self, mode: str) -> io.BufferedReader:
        return self._connection.reader()

    def close(self) -> None:
        pass


class _DirectReply:
    def __init__(
        self, connection: Connection, method: str, url: SplitResult, headers: Mapping[str, str]
    ):
        """Send the request and wait for the head of the reply. Blocks."""
        self._connection = connection
        client = http.client.HTTPConnection(url.hostname or "")
        client.sock = _Borrowed(connection)
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        try:
            client.request(method, target, headers={"Host": url.netloc, **headers})
            self._response = client.getresponse()
            for _ in range(_INTERIM_REPLIES):  # http.client skips only the status 100
                if self._response.status in (102, 103):
                    self._response.headers = None  # type: ignore[assignment]
                    self._response.begin()
        except (OSError, http.client.HTTPException) as error:
            raise network_error(connection.failure or error) from None
        if connection.failure:
            raise connection.cut_short()
        self.status = self._response.status
        self.headers: Mapping[str, str] = {
            name.lower(): value for name, value in self._response.getheaders()
        }
        length = self.headers.get("content-length", "").strip()
        framed = length.isdecimal() and "transfer-encoding" not in self.headers
        self._remaining = int(length) if framed and method == "GET" else None

    async def read_into(self, buffer: memoryview) -> int:
        return await self._connection.run(self.receive, buffer)

    def receive(self, buffer: memoryview) -> int:
        try:
            nbytes = self._response.readinto(buffer)
        except http.client.IncompleteRead as error:
            raise self._connection.cut_short(len(error.partial)) from None
        except (http.client.HTTPException, ValueError):
            raise TransportError("the server's chunked body is malformed", retryable=True) from None
        if self._remaining is not None:
            self._remaining -= nbytes
        if nbytes < len(buffer) and (self._remaining or self._connection.failure):
            raise self._connection.cut_short(nbytes)
        keeps_alive = self.headers.get("connection", "").lower() != "close"
        if self._response.isclosed() and self._response.version == 11 and keeps_alive:
            self._connection.reusable = True
        return nbytes


def _exchange(
    connection: Connection,
    method: str,
    url: SplitResult,
    headers: Mapping[str, str],
    sink: BodySink | None,
) -> _DirectReply:
    reply = _DirectReply(connection, method, url, headers)
    if sink and (buffer := sink.place_for(reply)):
        nbytes = reply.receive(buffer)
        # Reading on takes in a chunked body's end mark, which frees the connection.
        check_landed(nbytes, buffer, reply.receive(memoryview(bytearray(1))))
        sink.nbytes = nbytes
        sink.on_filled(nbytes)
    return reply


@asynccontextmanager
async def send(
    pool: ConnectionPool,
    method: str,
    url: SplitResult,
    headers: Mapping[str, str],
    sink: BodySink | None,
    tls: ssl.SSLContext | None,
) -> AsyncIterator[_DirectReply]:
    endpoint = Endpoint(url.hostname or "", url.port or (443 if tls else 80), tls)
    async with pool.borrow(endpoint) as connection:
        yield await connection.run(_exchange, connection, method, url, headers, sink)
