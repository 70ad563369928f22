"""Requests through aiohttp, which knows proxies. Bodies are copied, on the loop."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
from yarl import URL

from aiotensor.core.errors import AccessError, AiotensorError, TransportError
from aiotensor.drivers.http.reply import BodySink, check_landed
from aiotensor.drivers.sockets import network_error

_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


def _translated(error: Exception, nbytes_done: int = 0) -> AiotensorError | ValueError:
    """Never chained, since aiohttp's errors quote signed URLs and tokens."""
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


class _GeneralReply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = {
            name.lower(): value for name, value in response.headers.items()
        }
        self._content = response.content

    async def read_into(self, buffer: memoryview) -> int:
        done = 0
        try:
            while done < len(buffer) and (data := await self._content.read(len(buffer) - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
        except _FAILURES as error:
            raise _translated(error, done) from None
        return done


class Session:
    def __init__(self, timeout: float) -> None:
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            requote_redirect_url=False,
        )

    @asynccontextmanager
    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        sink: BodySink | None,
        tls: ssl.SSLContext | None,
        proxy: str | None,
    ) -> AsyncIterator[_GeneralReply]:
        try:
            response = await self._session.request(
                method,
                URL(url, encoded=True),  # or yarl rewrites escapes, and signatures fail
                headers=headers,
                ssl=tls or True,
                proxy=proxy,
                allow_redirects=False,
            )
        except _FAILURES as error:
            raise _translated(error) from None
        try:
            reply = _GeneralReply(response)
            if sink and (buffer := sink.place_for(reply)):
                nbytes = await reply.read_into(buffer)
                check_landed(nbytes, buffer, await reply.read_into(memoryview(bytearray(1))))
                sink.nbytes = nbytes
            yield reply
        finally:
            response.release()

    async def aclose(self) -> None:
        await self._session.close()
