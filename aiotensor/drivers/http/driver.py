"""http:// and https:// URLs, read-only."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

from aiotensor.drivers.http.route import RedirectingRoute
from aiotensor.drivers.http.source import HttpSource
from aiotensor.drivers.http.transport import Transport
from aiotensor.drivers.options import DEFAULT_TIMEOUT, checked_count, checked_timeout

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_OUR_HEADERS = frozenset({"range", "if-match", "accept-encoding"})


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Messages name the header but never quote its value."""
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError("headers must map strings to strings")
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OUR_HEADERS:
            raise ValueError(f"the header {name!r} cannot be set")
        if not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"the header {name!r} has a line break or a non-ASCII character")
    return {"Host" if name.lower() == "host" else name: value for name, value in headers.items()}


class HttpDriver:
    request_nbytes = 8 << 20

    def __init__(
        self,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        ca_file: str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        concurrency: int = 32,
        in_place: bool = True,
    ) -> None:
        self.concurrency = checked_count("concurrency", concurrency)
        self._headers = checked_headers(headers or {})
        self._transport = Transport(
            timeout=checked_timeout(timeout), ca_file=ca_file, proxy=proxy, in_place=in_place
        )

    def open(self, url: str) -> AbstractAsyncContextManager[HttpSource]:
        route = RedirectingRoute(self._transport, url, self._headers)
        return HttpSource.open(url, route, self._transport.workers)

    async def aclose(self) -> None:
        await self._transport.aclose()
