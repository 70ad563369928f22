"""The interface of an HTTP response, and the meaning of its status and headers."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Protocol

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    SourceChangedError,
    TransportError,
)

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)")
# Cloudflare answers 520 to 524 when it has trouble reaching the server behind it.
RETRYABLE_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524})
THROTTLING_STATUSES = frozenset({429, 503})
# Values of Content-Encoding that leave the body as it is. Ceph, NooBaa and versitygw repeat the
# "aws-chunked" of the upload, and object stores repeat any label that an uploader has set.
_NOT_COMPRESSION = frozenset({"", "identity", "aws-chunked", "binary", "none", "utf-8"})


class Response(Protocol):
    """A response whose status and headers have arrived. Both HTTP clients implement this."""

    status: int
    headers: Mapping[str, str]
    """The header names are in lower case."""

    async def read_into(self, buffer: memoryview) -> int:
        """Receive the next bytes of the body into `buffer`, and return their count.

        A count below `len(buffer)` means that the body is complete. A body that breaks off raises
        `TransportError`.
        """


@dataclass
class BodySink:
    """Tells a client, before the request is sent, where to put the response's body.

    One job in one worker thread can then receive both the headers and the body.
    """

    buffer_for: Callable[[Response], memoryview | None]
    """Checks the status and headers, and returns the buffer that the body must fill exactly.

    Returns None to leave the body unread. May be called in a worker thread.
    """
    on_filled: Callable[[int], None] = lambda nbytes: None
    """Called with the body's size once the buffer is full, but only if a worker filled it."""
    nbytes: int = 0
    """Set by the client to the body's size once the buffer is full."""


def check_body_length(nbytes: int, buffer: memoryview, excess: int) -> None:
    """Raise unless the body filled `buffer` exactly. `excess` counts bytes read beyond it."""
    if nbytes < len(buffer):
        raise TransportError("the body ended early", retryable=True, nbytes_done=nbytes)
    if excess:
        raise TransportError("the server sent more than its Content-Range says")


async def read_body(response: Response, limit: int) -> bytes:
    """Read a small body, such as a listing or an error. Reading stops at about `limit` bytes."""
    body = bytearray()
    scratch = memoryview(bytearray(min(limit, 256 << 10)))
    with without_resuming():
        while len(body) < limit and (nbytes := await response.read_into(scratch)):
            body += scratch[:nbytes]
    return bytes(body)


@contextmanager
def without_resuming() -> Iterator[None]:
    """Reset `nbytes_done` in a `TransportError`, so that a retry starts from the beginning.

    Use this around reads into a temporary buffer, where the bytes received so far are discarded.
    """
    try:
        yield
    except TransportError as error:
        error.nbytes_done = 0
        raise


def cache_status(response: Response) -> str | None:
    """Return what the cache nearest to the client did, as one word such as HIT or MISS."""
    headers = response.headers
    if standard := headers.get("cache-status"):  # RFC 9211
        return "HIT" if re.search(r";\s*hit\b", standard.rpartition(",")[2]) else "MISS"
    vendor_status = (
        headers.get("cf-cache-status") or headers.get("x-cache-status") or headers.get("x-cache")
    )
    word = re.search(r"\w{1,24}", (vendor_status or "").rpartition(",")[2], re.ASCII)
    return word[0].upper() if word else None


def error_for_status(response: Response) -> AiotensorError:
    """Return the error for a response whose status brings no data.

    The message never quotes the server's reason phrase or body, which may hold secrets.
    """
    message = f"the server answered {response.status}"
    if response.status in (404, 410):
        return NotFoundError(f"not found: {message}")
    if response.status in (401, 403, 407):
        return AccessError(f"access denied: {message}")
    if response.status == 618:  # from the CDN that serves GitHub's releases
        return AccessError(f"the signed URL has expired: {message}")
    if response.status == 412:
        return SourceChangedError("the object was replaced while it was being read")
    delay = response.headers.get("retry-after", "")
    if not delay and response.status == 429:
        # The Hugging Face hub sends the seconds until its limit resets as `t` in RateLimit.
        reset = re.search(r"\bt=(\d+)", response.headers.get("ratelimit", ""))
        delay = reset[1] if reset else ""
    wait = parse_retry_after(delay)
    if wait:
        message += f" and asks to wait {wait:.0f} s"
    elif response.status in THROTTLING_STATUSES:
        wait = 0.0
    retryable = response.status in RETRYABLE_STATUSES
    return TransportError(message, retryable=retryable, retry_after=wait)


def parse_retry_after(value: str) -> float | None:
    """Return the seconds to wait for a Retry-After value, which is a number or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def content_coding(response: Response) -> str | None:
    """Return the body's compression, such as "gzip", or None if it is not compressed."""
    codings = map(str.strip, response.headers.get("content-encoding", "").lower().split(","))
    return ", ".join(coding for coding in codings if coding not in _NOT_COMPRESSION) or None


def is_partial(response: Response) -> bool:
    """Return whether the body is a range of the object, as opposed to all of it or an error.

    Some servers send a range with the status 200. Others repeat the requested range in
    Content-Range but send the whole object, which shows in their Content-Length.
    """
    if response.status != 200:
        return response.status == 206
    match = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", "").strip())
    if not match:
        return False
    range_length = str(int(match[2]) - int(match[1]) + 1)
    length = response.headers.get("content-length", range_length).strip()
    return length == range_length if match[3] == "*" else length != match[3]


@dataclass(frozen=True)
class ContentRange:
    """The checked Content-Range header of a partial response."""

    nbytes: int
    total: int | None
    """The size of the whole object, if the server knows it."""

    @classmethod
    def from_response(cls, response: Response, *, offset: int, nbytes: int) -> "ContentRange":
        """Parse the header, and check it against the range that was requested.

        A server may send a shorter range from the same offset. Any other range raises
        `TransportError`.
        """
        match = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", "").strip())
        if not match or int(match[1]) != offset or not offset <= int(match[2]) < offset + nbytes:
            raise TransportError("the server sent another range than the one asked for")
        last = int(match[2])
        sent_nbytes = last - offset + 1
        total = None if match[3] == "*" else int(match[3])
        length = response.headers.get("content-length", str(sent_nbytes)).strip()
        if length != str(sent_nbytes) or (total is not None and total <= last):
            raise TransportError("the server's Content-Range contradicts its other figures")
        return cls(sent_nbytes, total)


@dataclass(frozen=True)
class Validators:
    """The headers that tell versions of an object apart: ETag and Last-Modified."""

    etag: str | None
    last_modified: str | None

    @classmethod
    def from_response(cls, response: Response) -> "Validators":
        return cls(response.headers.get("etag"), response.headers.get("last-modified"))

    @property
    def strong_etag(self) -> str | None:
        return None if not self.etag or self.etag.startswith("W/") else self.etag

    def conditions(self) -> dict[str, str]:
        """Return the request headers that make the server refuse any other version."""
        # A weak ETag never passes If-Match. `check` compares every response in any case.
        return {"If-Match": self.strong_etag} if self.strong_etag else {}

    def check(self, response: Response) -> None:
        """Raise `SourceChangedError` if the response's headers show another version."""
        other = Validators.from_response(response)
        if self.etag and other.etag:
            # Servers weaken the ETag of a response that they compress.
            same = self.etag.removeprefix("W/") == other.etag.removeprefix("W/")
        else:
            same = (
                not self.last_modified
                or not other.last_modified
                or self.last_modified == other.last_modified
            )
        if not same:
            raise SourceChangedError("the object was replaced while it was being read")
