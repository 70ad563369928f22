"""What a reply is, and what its status and headers mean."""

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
_RETRYABLE = frozenset({408, 425, 429, 500, 502, 503, 504})


class Reply(Protocol):
    status: int
    headers: Mapping[str, str]
    """With names in lower case."""

    async def read_into(self, buffer: memoryview) -> int:
        """Receive the next bytes. Fewer than asked for means that the body ended, whole."""


@dataclass
class BodySink:
    """Where a body should go, told in advance so that one thread can take head and body."""

    place_for: Callable[[Reply], memoryview | None]
    """Checks a reply's head. Gives no buffer for a reply that is to be read by other means."""
    on_filled: Callable[[int], None] = lambda nbytes: None
    """Called after the body has landed whole, if that was in a thread."""
    nbytes: int = 0
    """How much has landed."""


def check_landed(nbytes: int, buffer: memoryview, excess: int) -> None:
    if nbytes < len(buffer):
        raise TransportError("the body ended early", retryable=True, nbytes_done=nbytes)
    if excess:
        raise TransportError("the server sent more than its Content-Range says")


async def read_body(reply: Reply, limit: int) -> bytes:
    """A document, cut off at about `limit` bytes."""
    body, piece = bytearray(), memoryview(bytearray(min(limit, 256 << 10)))
    with without_resuming():
        while len(body) < limit and (nbytes := await reply.read_into(piece)):
            body += piece[:nbytes]
    return bytes(body)


@contextmanager
def without_resuming() -> Iterator[None]:
    """For reads into buffers of our own, where a failure leaves nothing to resume."""
    try:
        yield
    except TransportError as error:
        error.nbytes_done = 0
        raise


def cache_status(reply: Reply) -> str | None:
    """What the cache nearest to us did, in one word."""
    headers = reply.headers
    if standard := headers.get("cache-status"):  # RFC 9211
        return "HIT" if re.search(r";\s*hit\b", standard.rpartition(",")[2]) else "MISS"
    said = headers.get("cf-cache-status") or headers.get("x-cache-status") or headers.get("x-cache")
    word = re.search(r"\w{1,24}", (said or "").rpartition(",")[2], re.ASCII)
    return word[0].upper() if word else None


def error_for_status(reply: Reply) -> AiotensorError:
    """The error for a status that brings no data. A server's own words may hold secrets."""
    answer = f"the server answered {reply.status}"
    if reply.status in (404, 410):
        return NotFoundError(f"not found: {answer}")
    if reply.status in (401, 403, 407):
        return AccessError(f"access denied: {answer}")
    if reply.status == 412:
        return SourceChangedError("the object was replaced while it was being read")
    reset = re.search(r"\bt=(\d+)", reply.headers.get("ratelimit", "") * (reply.status == 429))
    wait = retry_after(reply.headers.get("retry-after") or (reset[1] if reset else ""))
    if wait:
        answer += f" and asks to wait {wait:.0f} s"
    return TransportError(answer, retryable=reply.status in _RETRYABLE, retry_after=wait)


def retry_after(value: str) -> float | None:
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def content_coding(reply: Reply) -> str | None:
    coding = reply.headers.get("content-encoding", "").strip().lower()
    return None if coding in ("", "identity") else coding


@dataclass(frozen=True)
class ContentRange:
    nbytes: int
    total: int | None

    @classmethod
    def of(cls, reply: Reply, *, offset: int, nbytes: int) -> "ContentRange":
        """What a 206 carries. It may be less than was asked for, but nothing else."""
        match = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "").strip())
        if not match or int(match[1]) != offset or not offset <= int(match[2]) < offset + nbytes:
            raise TransportError("the server sent another range than the one asked for")
        part = cls(int(match[2]) - offset + 1, None if match[3] == "*" else int(match[3]))
        length = reply.headers.get("content-length", str(part.nbytes)).strip()
        if length != str(part.nbytes) or (part.total is not None and part.total <= int(match[2])):
            raise TransportError("the server's Content-Range contradicts its other figures")
        return part


@dataclass(frozen=True)
class Validators:
    """What the server says to tell versions apart."""

    etag: str | None
    modified: str | None

    @classmethod
    def of(cls, reply: Reply) -> "Validators":
        return cls(reply.headers.get("etag"), reply.headers.get("last-modified"))

    @property
    def strong_etag(self) -> str | None:
        return None if not self.etag or self.etag.startswith("W/") else self.etag

    def conditions(self) -> dict[str, str]:
        # A weak ETag never passes If-Match. Replies are compared in any case.
        return {"If-Match": self.strong_etag} if self.strong_etag else {}

    def check(self, reply: Reply) -> None:
        other = Validators.of(reply)
        if self.etag and other.etag:
            # Servers weaken the ETag of a reply that they compress.
            same = self.etag.removeprefix("W/") == other.etag.removeprefix("W/")
        else:
            same = not (self.modified and other.modified) or self.modified == other.modified
        if not same:
            raise SourceChangedError("the object was replaced while it was being read")
