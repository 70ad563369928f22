"""Gets a request to where an object really is: redirects, credentials and expiring URLs."""

import asyncio
import base64
import string
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Protocol
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from aiotensor.core.errors import TransportError
from aiotensor.drivers.http.response import RETRYABLE_STATUSES, BodySink, Response
from aiotensor.drivers.http.transport import Transport

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 10


class Route(Protocol):
    """A way to send requests to one object, which hides redirects and signatures."""

    def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AbstractAsyncContextManager[Response]:
        """Send a GET with these headers to the object, and yield the final response."""


def normalize_url(url: str, *, encoding: str = "utf-8") -> SplitResult:
    """Return the URL as it is sent, without credentials or a fragment.

    Unsafe characters are escaped. Existing escapes are never rewritten, because that would break a
    signed URL.
    """
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        port = "" if parts.port is None else f":{parts.port}"
        path = quote(parts.path, string.punctuation, encoding, "surrogateescape")
        query = quote(parts.query, string.punctuation, encoding, "surrogateescape")
    except ValueError:
        host = ""  # raise below, because this error may quote secrets from the URL
    if not host or not host.isprintable() or " " in host or parts.scheme not in ("http", "https"):
        raise ValueError("not a valid HTTP URL: check its scheme, host and port")
    if ":" in host:  # an IPv6 address
        host = f"[{host}]"
    return SplitResult(parts.scheme, host + port, path, query, "")


class RedirectingRoute:
    """A route that follows redirects, and sends later requests straight to where they led.

    The final URL is often signed and expires. When it is refused, the route resolves the original
    URL again.
    """

    def __init__(self, transport: Transport, url: str, headers: Mapping[str, str]) -> None:
        self._transport = transport
        self._original_url = normalize_url(url)
        self._resolved_url = self._original_url
        """Where redirects last led. Requests are sent here first."""
        self._caller_headers = _with_basic_auth(url, headers)
        self._redirecting: set[SplitResult] = set()
        """The URLs that are known to answer with a redirect."""
        self._resolving = asyncio.Lock()

    @asynccontextmanager
    async def get(
        self, headers: Mapping[str, str], sink: BodySink | None = None
    ) -> AsyncIterator[Response]:
        async with AsyncExitStack() as exit_stack:
            while True:
                resolved = self._resolved_url
                response = await self._follow(resolved, headers, sink, exit_stack)
                if resolved is self._original_url or not _may_have_expired(response.status):
                    break
                await exit_stack.aclose()
                # One request resolves the original URL again, and the others loop to use its
                # result. The resolving request accepts whatever response it gets, so each round
                # completes at least one request, however soon the new URL expires.
                async with self._resolving:
                    if self._resolved_url is resolved:
                        response = await self._follow(self._original_url, headers, sink, exit_stack)
                        break
            yield response

    async def head(self, *, final_header: str) -> Response:
        """Send a HEAD request, following only the redirects that stay on the URL's own origin.

        A redirect that has the header `final_header` is not followed either.
        """
        url = self._original_url
        for _ in range(_MAX_REDIRECTS + 1):
            async with self._transport.get(url, self._caller_headers, method="HEAD") as response:
                await response.read_into(memoryview(bytearray(1)))  # frees the connection
            if response.status not in _REDIRECTS or "location" not in response.headers:
                return response
            url = _redirect_url(url, response.headers["location"])
            if final_header in response.headers or not _same_origin(url, self._original_url):
                return response
        raise TransportError(f"more than {_MAX_REDIRECTS} redirects")

    def expect_redirect(self) -> None:
        """Note that the original URL redirects, so that no Range header is sent to it."""
        self._redirecting.add(self._original_url)

    async def _follow(
        self,
        url: SplitResult,
        headers: Mapping[str, str],
        sink: BodySink | None,
        exit_stack: AsyncExitStack,
    ) -> Response:
        """Follow redirects from `url`, and return the final response, open in `exit_stack`."""
        first = url
        for _ in range(_MAX_REDIRECTS + 1):
            # Some hosts sign a redirect for only the range that was requested, so a URL that is
            # known to redirect is requested without the Range and If-Match headers.
            expects_redirect = url in self._redirecting
            request_headers = self._headers_for(url) | ({} if expects_redirect else dict(headers))
            response = await exit_stack.enter_async_context(
                self._transport.get(url, request_headers, sink)
            )
            if response.status in _REDIRECTS and "location" in response.headers:
                self._redirecting.add(url)
                url = _redirect_url(url, response.headers["location"])
            elif expects_redirect and response.status == 200:
                # The URL has stopped redirecting. Request it again with all the headers.
                self._redirecting.discard(url)
            else:
                # A late response from an old resolved URL must not displace a newer URL.
                if response.status < 300 and (url is not first or first is self._original_url):
                    self._resolved_url = url
                return response
            await exit_stack.aclose()
        raise TransportError(f"more than {_MAX_REDIRECTS} redirects")

    def _headers_for(self, url: SplitResult) -> dict[str, str]:
        """Return the caller's headers if `url` is on the caller's host. They may hold secrets."""
        upgraded = url.scheme == "https" and url.netloc == self._original_url.netloc
        return (
            dict(self._caller_headers) if _same_origin(url, self._original_url) or upgraded else {}
        )


def _may_have_expired(status: int) -> bool:
    """Return whether a status may mean that a signed URL has expired.

    Servers agree on no status for that: 400, 403, 404, 410 and GitHub's 618 are all in use. So any
    refusal counts, unless it is temporary or is about the object's version or size.
    """
    return status >= 400 and status not in RETRYABLE_STATUSES and status not in (412, 416)


def _same_origin(first: SplitResult, second: SplitResult) -> bool:
    return (first.scheme, first.netloc) == (second.scheme, second.netloc)


def _redirect_url(url: SplitResult, location: str) -> SplitResult:
    """Resolve a Location header. An invalid URL or a downgrade from HTTPS is an error."""
    try:
        # An absolute URL is kept unchanged, because urljoin would normalize a signed path.
        absolute = location.lower().startswith(("http://", "https://"))
        resolved = normalize_url(
            location if absolute else urljoin(url.geturl(), location), encoding="latin1"
        )
    except ValueError:
        raise TransportError("the server redirected to an invalid URL") from None
    if (url.scheme, resolved.scheme) == ("https", "http"):
        raise TransportError("the server redirected from HTTPS to plain HTTP")
    return resolved


def _with_basic_auth(url: str, headers: Mapping[str, str]) -> dict[str, str]:
    """Add the URL's user and password as an Authorization header, unless there is one."""
    parts = urlsplit(url)
    if parts.username is None or any(name.lower() == "authorization" for name in headers):
        return dict(headers)
    credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {**headers, "Authorization": f"Basic {base64.b64encode(credentials).decode()}"}
