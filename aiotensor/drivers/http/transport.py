"""Sends one HTTP request, with `socket_client` or, if a proxy is in use, with `aiohttp_client`.

aiohttp is imported only when it is needed, because importing it takes about as long as loading a
gigabyte.
"""

import asyncio
import importlib
import os
import re
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

from aiotensor._version import __version__
from aiotensor.core.checks import DEFAULT_TIMEOUT, check_flags, checked_seconds
from aiotensor.drivers import scope
from aiotensor.drivers.http import socket_client
from aiotensor.drivers.http.response import BodySink, Response, cache_status
from aiotensor.drivers.net.pool import ConnectionPool
from aiotensor.drivers.net.streams import TlsContext, tls_context

if TYPE_CHECKING:
    from aiotensor.drivers.http.aiohttp_client import AiohttpClient


_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_RESERVED_HEADERS = frozenset({"range", "if-match", "accept-encoding"})


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Validate the caller's headers and return a copy. Errors never quote a header's value."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError("headers must map strings to strings")
        if not _HEADER_NAME.fullmatch(name):  # not quoted, because it may be a whole header
            raise ValueError("a header's name is not valid; pass headers as {'Name': 'value'}")
        if name.lower() in _RESERVED_HEADERS:
            raise ValueError(f"the header {name!r} cannot be set")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"the header {name!r} has a line break or a non-ASCII character")
    return {"Host" if name.lower() == "host" else name: value for name, value in headers.items()}


class Transport:
    """The connections, TLS context and proxy settings that a driver's requests share.

    The arguments are the storage options in docs/stores.md. `proxy=None` takes the proxy from the
    environment, and `proxy=""` uses none.
    """

    def __init__(
        self,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        ca_file: str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        in_place: bool = True,
    ) -> None:
        timeout = checked_seconds("timeout", timeout)
        check_flags(in_place=in_place)
        if not isinstance(proxy, str | None):
            raise TypeError(f"proxy must be a URL, not {type(proxy).__name__}")
        self._pool = ConnectionPool(timeout)
        self.workers = self._pool.workers
        self._timeout = timeout
        self._proxy = proxy
        self._proxies = urllib.request.getproxies_environment()
        self._in_place = in_place
        self._ca_file = ca_file
        self._tls = tls_context(ca_file) if ca_file else None
        self._aiohttp: AiohttpClient | None = None
        self._setup_lock = asyncio.Lock()

    def get(
        self,
        url: SplitResult,
        headers: Mapping[str, str],
        sink: BodySink | None = None,
        method: str = "GET",
    ) -> AbstractAsyncContextManager[Response]:
        """Send a request that has no body. See `request`."""
        return self.request(method, url, headers, sink=sink)

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: SplitResult,
        headers: Mapping[str, str],
        *,
        body: memoryview | None = None,
        sink: BodySink | None = None,
    ) -> AsyncIterator[Response]:
        """Send one request and yield its response, without following redirects.

        With a `body`, the headers must include Content-Length. If the response's body is left
        unread, the connection is closed instead of being reused.
        """
        proxy = self._proxy_for(url)
        headers = {"Accept-Encoding": "identity", **headers}
        if not any(name.lower() == "user-agent" for name in headers):
            headers["User-Agent"] = f"aiotensor/{__version__}"
        request: AbstractAsyncContextManager[Response]
        if self._in_place and not proxy:
            tls = await self._tls_context() if url.scheme == "https" else None
            request = socket_client.send(self._pool, method, url, headers, body, sink, tls)
        else:
            client = await self._aiohttp_client()
            request = client.send(method, url.geturl(), headers, body, sink, proxy)
        scope.count_request()
        async with request as response:
            if status := cache_status(response):
                scope.current().counters.add_cache_status(status)
            yield response

    def _proxy_for(self, url: SplitResult) -> str | None:
        proxy = self._proxy
        if (
            proxy is None
            and url.scheme in self._proxies
            and not urllib.request.proxy_bypass_environment(  # type: ignore[attr-defined]
                url.netloc, self._proxies
            )
        ):
            proxy = self._proxies[url.scheme]
        if proxy and "://" not in proxy:
            return f"http://{proxy}"
        return proxy or None

    async def _tls_context(self) -> TlsContext:
        """Return the TLS context. It is created in a worker, because loading the CAs blocks."""
        async with self._setup_lock:
            self._tls = context = self._tls or await self.workers.run(lambda: tls_context(None))
        return context

    async def _aiohttp_client(self) -> "AiohttpClient":
        """Return the aiohttp client. The first call imports aiohttp in a worker thread."""
        async with self._setup_lock:
            if self._aiohttp is None:
                load = partial(importlib.import_module, "aiotensor.drivers.http.aiohttp_client")
                module = await self.workers.run(load)
                tls = await self.workers.run(module.tls_context, self._ca_file)
                self._aiohttp = module.AiohttpClient(self._timeout, tls)
        return self._aiohttp

    async def aclose(self) -> None:
        if self._aiohttp:
            await self._aiohttp.aclose()
        self._pool.close()
