"""Sends one request: over our own sockets, or through aiohttp where a proxy is in the way.

aiohttp is imported only when needed. That takes about as long as loading a gigabyte.
"""

import asyncio
import importlib
import os
import re
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

from aiotensor._version import __version__
from aiotensor.core.checks import DEFAULT_TIMEOUT, check_flags, checked_seconds
from aiotensor.drivers import scope
from aiotensor.drivers.http import direct
from aiotensor.drivers.http.reply import BodySink, Reply, cache_status
from aiotensor.drivers.sockets import ConnectionPool, tls_context

if TYPE_CHECKING:
    from aiotensor.drivers.http.general import Session


_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_OUR_HEADERS = frozenset({"range", "if-match", "accept-encoding"})


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Messages name the header but never quote its value."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError("headers must map strings to strings")
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OUR_HEADERS:
            raise ValueError(f"the header {name!r} cannot be set")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"the header {name!r} has a line break or a non-ASCII character")
    return {"Host" if name.lower() == "host" else name: value for name, value in headers.items()}


class Transport:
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
        self._tls = tls_context(ca_file) if ca_file else None
        self._session: Session | None = None
        self._preparing = asyncio.Lock()

    @asynccontextmanager
    async def get(
        self,
        url: SplitResult,
        headers: Mapping[str, str],
        sink: BodySink | None = None,
        method: str = "GET",
    ) -> AsyncIterator[Reply]:
        """Redirects are not followed. A body that is left unread costs the connection."""
        tls = await self._tls_context() if url.scheme == "https" else None
        proxy = self._proxy_for(url)
        headers = {"Accept-Encoding": "identity", **headers}
        if not any(name.lower() == "user-agent" for name in headers):
            headers["User-Agent"] = f"aiotensor/{__version__}"
        request: AbstractAsyncContextManager[Reply]
        if self._in_place and not proxy:
            request = direct.send(self._pool, method, url, headers, sink, tls)
        else:
            request = (await self._general()).send(method, url.geturl(), headers, sink, tls, proxy)
        scope.count_request()
        async with request as reply:
            if status := cache_status(reply):
                scope.current().counters.add_cache_status(status)
            yield reply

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

    async def _tls_context(self) -> ssl.SSLContext:
        async with self._preparing:
            self._tls = self._tls or await self.workers.run(tls_context, None)
        return self._tls

    async def _general(self) -> "Session":
        async with self._preparing:
            if self._session is None:
                load = partial(importlib.import_module, "aiotensor.drivers.http.general")
                self._session = (await self.workers.run(load)).Session(self._timeout)
        return self._session

    async def aclose(self) -> None:
        if self._session:
            await self._session.aclose()
        self._pool.close()
