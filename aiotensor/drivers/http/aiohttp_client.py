"""The HTTP client for proxies and for `in_place=False`, built on aiohttp.

It is slower than `socket_client`, because it copies each body on the event loop.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from aiotensor.core.errors import AccessError, AiotensorError, TransportError
from aiotensor.drivers.http.response import BodySink, check_body_length
from aiotensor.drivers.net.connection import network_error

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
        return TransportError(answer, retryable=error.status >= 500)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return network_error(error.certificate_error)
    return network_error(error, nbytes_done=nbytes_done)


def tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Create the kind of context that aiohttp needs. This blocks."""
    return ssl.create_default_context(cafile=ca_file and os.fspath(ca_file))


class _AiohttpResponse:
    """An aiohttp response, adapted to the `Response` protocol."""

    def __init__(self, raw: aiohttp.ClientResponse) -> None:
        self.status = raw.status
        self.headers: Mapping[str, str] = {
            name.lower(): value for name, value in raw.headers.items()
        }
        self._content = raw.content

    async def read_into(self, buffer: memoryview) -> int:
        done = 0
        try:
            while done < len(buffer) and (data := await self._content.read(len(buffer) - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
        except _FAILURES as error:
            raise _translated(error, done) from None
        return done


class _RequestBody(aiohttp.Payload):
    """Feeds a body to aiohttp, which has no timeout for sending, and extends `deadline` as it goes.

    The socket gets copies, because it may go on sending after the caller has reused the buffer.
    """

    def __init__(self, data: memoryview, deadline: asyncio.Timeout, timeout: float) -> None:
        super().__init__(data)
        self._size = len(data)
        self._data = data
        self._deadline = deadline
        self._timeout = timeout

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._data, encoding, errors)

    async def write(self, writer: Any) -> None:
        transport = writer.transport
        try:
            for offset in range(0, len(self._data), _SEND_NBYTES):
                with suppress(RuntimeError):  # the response came early, which ends the deadline
                    self._deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)
                await writer.write(self._data[offset : offset + _SEND_NBYTES].tobytes())
        except BaseException:
            if transport:
                transport.abort()  # merely closed, it would wait for a stalled server to read on
            raise


class AiohttpClient:
    """An aiohttp session that keeps no cookies, follows no redirects and decompresses nothing."""

    def __init__(self, timeout: float, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._timeout = timeout
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout),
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
        try:
            async with asyncio.timeout(None) as deadline:
                raw = await self._session.request(
                    method,
                    URL(url, encoded=True),  # otherwise yarl rewrites escapes, breaking signatures
                    headers=headers,
                    data=_RequestBody(body, deadline, self._timeout) if body else None,
                    ssl=self._tls,
                    proxy=proxy,
                    allow_redirects=False,
                )
        except _FAILURES as error:
            raise _translated(error) from None
        try:
            response = _AiohttpResponse(raw)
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
