"""Sends one GET: over our own sockets, or through aiohttp where a proxy is in the way.

aiohttp is imported only when needed. That takes about as long as loading a gigabyte.
"""

import asyncio
import importlib
import os
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

from aiotensor._version import __version__
from aiotensor.drivers.http import direct
from aiotensor.drivers.http.reply import Landing, Reply
from aiotensor.drivers.sockets import ConnectionPool

if TYPE_CHECKING:
    from aiotensor.drivers.http.general import Session


def tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file and os.fspath(ca_file))
    except OSError as error:
        raise ValueError(f"ca_file {ca_file!r} cannot be used: {error}") from None


class Transport:
    def __init__(
        self,
        *,
        timeout: float,
        ca_file: str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        in_place: bool = True,
    ) -> None:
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
        self, url: SplitResult, headers: Mapping[str, str], landing: Landing | None = None
    ) -> AsyncIterator[Reply]:
        """Redirects are not followed. A body that is left unread costs the connection."""
        tls = await self._tls_context() if url.scheme == "https" else None
        proxy = self._proxy_for(url)
        headers = {"Accept-Encoding": "identity", **headers}
        if not any(name.lower() == "user-agent" for name in headers):
            headers["User-Agent"] = f"aiotensor/{__version__}"
        request: AbstractAsyncContextManager[Reply]
        if self._in_place and not proxy:
            request = direct.get(self._pool, url, headers, landing, tls)
        else:
            request = (await self._general()).get(url.geturl(), headers, landing, tls, proxy)
        async with request as reply:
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
