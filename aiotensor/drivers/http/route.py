"""Getting a request to where an object is: redirects, credentials and expiring URLs."""

import asyncio
import base64
import string
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Protocol
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.reply import BodySink, Reply
from aiotensor.drivers.http.transport import Transport

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 10
_EXPIRED = frozenset({400, 401, 403, 404, 410})


class Route(Protocol):
    def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AbstractAsyncContextManager[Reply]:
        """Send a GET with these headers to the object, and give the final reply."""


def split(url: str, *, encoding: str = "utf-8") -> SplitResult:
    """The URL as it is sent: no credentials, and escapes added but never rewritten."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        port = "" if parts.port is None else f":{parts.port}"
        path, query = (
            quote(text, string.punctuation, encoding, "surrogateescape") for text in parts[2:4]
        )
    except ValueError:
        host = ""  # the error would quote the URL, secrets and all
    if not host or not host.isprintable() or " " in host or parts.scheme not in ("http", "https"):
        raise ValueError("not a valid HTTP URL: check its scheme, host and port")
    return SplitResult(parts.scheme, (f"[{host}]" if ":" in host else host) + port, path, query, "")


class RedirectingRoute:
    """Remembers where redirects led, and starts over when that place stops answering."""

    def __init__(self, transport: Transport, url: str, headers: Mapping[str, str]) -> None:
        self._transport = transport
        self._start = self._target = split(url)
        self._own_headers = _with_basic_auth(url, headers)
        self._redirecting: set[SplitResult] = set()
        self._resolving = asyncio.Lock()

    @asynccontextmanager
    async def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AsyncIterator[Reply]:
        async with AsyncExitStack() as open_reply:
            while True:
                target = self._target
                reply = await self._follow(target, headers, sink, open_reply)
                if target is self._start or reply.status not in _EXPIRED:
                    break
                await open_reply.aclose()
                # One request resolves and the others use its result. The one that resolves is
                # final, so every round ends one request, however soon the new URL expires.
                async with self._resolving:
                    if self._target is target:
                        reply = await self._follow(self._start, headers, sink, open_reply)
                        break
            yield reply

    async def head(self) -> Reply:
        """What the URL's own origin says of it. A redirect to another is not followed."""
        url = self._start
        for _ in range(_MAX_REDIRECTS + 1):
            async with self._transport.get(url, self._own_headers, method="HEAD") as reply:
                await reply.read_into(memoryview(bytearray(1)))  # frees the connection
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return reply
            url = _redirect_target(url, reply.headers["location"])
            if url[:2] != self._start[:2]:
                return reply
        raise TransportError(f"more than {_MAX_REDIRECTS} redirects")

    def expect_redirect(self) -> None:
        self._redirecting.add(self._start)

    async def _follow(
        self,
        url: SplitResult,
        headers: Mapping[str, str],
        sink: BodySink | None,
        open_reply: AsyncExitStack,
    ) -> Reply:
        first = url
        for _ in range(_MAX_REDIRECTS + 1):
            # Some hosts sign a redirect for just the range that was asked for.
            bare = url in self._redirecting
            sent = self._headers_for(url) | ({} if bare else dict(headers))
            reply = await open_reply.enter_async_context(self._transport.get(url, sent, sink))
            if reply.status in _REDIRECTS and "location" in reply.headers:
                self._redirecting.add(url)
                url = _redirect_target(url, reply.headers["location"])
            elif bare and reply.status == 200:
                self._redirecting.discard(url)
            else:
                # A late reply from an old target must not displace a newer one.
                if reply.status < 300 and (url is not first or first is self._start):
                    self._target = url
                return reply
            await open_reply.aclose()
        raise TransportError(f"more than {_MAX_REDIRECTS} redirects")

    def _headers_for(self, url: SplitResult) -> dict[str, str]:
        """Any of the caller's headers may be a secret, so they stay on the caller's host."""
        upgraded = url.scheme == "https" and url.netloc == self._start.netloc
        return dict(self._own_headers) if url[:2] == self._start[:2] or upgraded else {}


def _redirect_target(url: SplitResult, location: str) -> SplitResult:
    try:
        # A full URL is kept as it is: joining would tidy a path that may be signed.
        absolute = location.lower().startswith(("http://", "https://"))
        target = split(location if absolute else urljoin(url.geturl(), location), encoding="latin1")
    except ValueError:
        raise TransportError("the server redirected to an invalid URL") from None
    if (url.scheme, target.scheme) == ("https", "http"):
        raise TransportError("the server redirected from HTTPS to plain HTTP")
    return target


def _with_basic_auth(url: str, headers: Mapping[str, str]) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None or any(name.lower() == "authorization" for name in headers):
        return dict(headers)
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {**headers, "Authorization": f"Basic {base64.b64encode(pair).decode()}"}
