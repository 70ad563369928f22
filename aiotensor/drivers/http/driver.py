"""The read-only driver for http:// and https:// URLs."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiotensor.core.checks import checked_count
from aiotensor.drivers.http.route import RedirectingRoute
from aiotensor.drivers.http.source import HttpSource
from aiotensor.drivers.http.transport import Transport, checked_headers


class HttpDriver:
    """Opens objects on web servers.

    The keyword arguments are the storage options in docs/stores.md. Options that are not named here
    are passed to `Transport`.
    """

    request_nbytes = 8 << 20
    counts_requests = True
    forwards_options_to = Transport

    def __init__(
        self, *, headers: Mapping[str, str] | None = None, concurrency: int = 32, **transport: Any
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        self._headers = checked_headers(headers or {})
        self._transport = Transport(**transport)

    def open(self, url: str) -> AbstractAsyncContextManager[HttpSource]:
        route = RedirectingRoute(self._transport, url, self._headers)
        return HttpSource.open(url, route, self._transport.workers)

    async def aclose(self) -> None:
        await self._transport.aclose()
