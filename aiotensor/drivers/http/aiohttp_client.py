"""The HTTP client for proxies and for `in_place=False`, built on aiohttp.

It is slower than `socket_client`, because it copies each body on the event loop.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from yarl import URL

from aiotensor.core.errors import AccessError, AiotensorError, TransportError
from aiotensor.drivers.http.response import BodySink, check_body_length
from aiotensor.drivers.net.connection import network_error, undelivered_nbytes
from aiotensor.drivers.net.streams import WAKE_SECONDS

_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_SEND_NBYTES = 256 << 10


def _translated(error: Exception, nbytes_done: int = 0) -> AiotensorError | ValueError:
    """Translate an aiohttp error. Never chain the original: it quotes signed URLs and tokens."""
    if isinstance(error, aiohttp.InvalidURL):
        return ValueError("the proxy's URL is not valid")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        answer = f"the proxy answered {error.status}"
        if error.status in (401, 403, 407):
            return AccessError(answer)
        if error.status == 429:  # a proxy's 503 usually means that it could not connect
            return TransportError(answer, retryable=True, retry_after=0.0)
        return TransportError(answer, retryable=error.status >= 500)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return network_error(error.certificate_error)
    return network_error(error, nbytes_done=nbytes_done)


def tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Create the kind of context that aiohttp needs. This blocks."""
    return ssl.create_default_context(cafile=ca_file and os.fspath(ca_file))


class _AiohttpResponse:
    """An aiohttp response, adapted to the `Response` protocol."""

    def __init__(self, raw: aiohttp.ClientResponse, timeout: float | None) -> None:
        """`timeout` limits each read. It is None if aiohttp's own timeout does that."""
        self._timeout = timeout
        self.status = raw.status
        self.headers: Mapping[str, str] = {
            name.lower(): value for name, value in raw.headers.items()
        }
        self._content = raw.content

    async def read_into(self, buffer: memoryview) -> int:
        done = 0
        try:
            while done < len(buffer) and (data := await self._read(len(buffer) - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
        except _FAILURES as error:
            raise _translated(error, done) from None
        return done

    async def _read(self, max_nbytes: int) -> bytes:
        async with asyncio.timeout(self._timeout):
            return await self._content.read(max_nbytes)


class _RequestBody(aiohttp.Payload):
    """Feeds a body to aiohttp, and extends `deadline` for as long as its bytes are moving.

    aiohttp has no timeout for sending, and would start to wait for the response while the body is
    still in the socket's buffers. Call `stop_watching` when the response has arrived.

    The socket gets copies, because it may go on sending after the caller has reused the buffer.
    """

    def __init__(self, data: memoryview, deadline: asyncio.Timeout, timeout: float) -> None:
        super().__init__(data)
        self._size = len(data)
        self._data = data
        self._deadline = deadline
        self._timeout = timeout
        self._written_nbytes = 0
        self._next_check: asyncio.TimerHandle | None = None

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._data, encoding, errors)

    async def write(self, writer: Any) -> None:
        transport = writer.transport
        self.stop_watching()  # aiohttp repeats a request if it finds its connection closed
        if transport:
            self._watch(transport.get_extra_info("socket"), None)
        try:
            for offset in range(0, len(self._data), _SEND_NBYTES):
                self._written_nbytes = offset
                await writer.write(self._data[offset : offset + _SEND_NBYTES].tobytes())
        except BaseException:
            if transport:
                transport.abort()  # merely closed, it would wait for a stalled server to read on
            raise

    def _watch(self, socket: Any, last_position: object) -> None:
        loop = asyncio.get_running_loop()
        position = self._written_nbytes, undelivered_nbytes(socket.fileno()) if socket else 0
        if position != last_position:
            try:
                self._deadline.reschedule(loop.time() + self._timeout)
            except RuntimeError:  # the response has come, or the deadline has passed
                return
        self._next_check = loop.call_later(WAKE_SECONDS, self._watch, socket, position)

    def stop_watching(self) -> None:
        if self._next_check:
            self._next_check.cancel()


class AiohttpClient:
    """An aiohttp session that keeps no cookies, follows no redirects and decompresses nothing."""

    def __init__(self, timeout: float, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._timeout = timeout
        self._session = aiohttp.ClientSession(
            auto_decompress=False,
            skip_auto_headers=["Content-Type"],
            cookie_jar=aiohttp.DummyCookieJar(),
            requote_redirect_url=False,
        )

    @asynccontextmanager
    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: memoryview | None,
        sink: BodySink | None,
        proxy: str | None,
    ) -> AsyncIterator[_AiohttpResponse]:
        deadline = asyncio.timeout(None)
        payload = _RequestBody(body, deadline, self._timeout) if body else None
        # With a body, `deadline` takes the place of aiohttp's timeout for the response.
        timeouts = aiohttp.ClientTimeout(
            total=None, sock_connect=self._timeout, sock_read=None if body else self._timeout
        )
        try:
            async with deadline:
                raw = await self._session.request(
                    method,
                    URL(url, encoded=True),  # otherwise yarl rewrites escapes, breaking signatures
                    headers=headers,
                    data=payload,
                    timeout=timeouts,
                    ssl=self._tls,
                    proxy=proxy,
                    allow_redirects=False,
                )
        except _FAILURES as error:
            raise _translated(error) from None
        finally:
            if payload:
                payload.stop_watching()
        try:
            response = _AiohttpResponse(raw, self._timeout if body else None)
            if sink and (buffer := sink.buffer_for(response)):
                nbytes = await response.read_into(buffer)
                check_body_length(
                    nbytes, buffer, await response.read_into(memoryview(bytearray(1)))
                )
                sink.nbytes = nbytes
            yield response
        finally:
            raw.release()

    async def aclose(self) -> None:
        await self._session.close()
