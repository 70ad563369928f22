"""Which keys hold an object. docs/stores.md specifies this, and stored objects rely on it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import msgspec

from aiotensor.core.errors import FormatError, LimitError

LAYOUT = 1
MAX_CHUNKS = 4_000_000


@dataclass(frozen=True)
class Account:
    """Where and as whom to connect."""

    host: str
    port: int
    is_secure: bool
    db: int
    username: str | None
    password: str | None = field(repr=False)


def parse_url(url: str) -> tuple[Account, str]:
    """The account, and the object's name. Messages never quote the URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or 6379
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        db = int(query.pop("db", 0))
        if not parts.hostname or query or parts.fragment or db < 0 or len(parts.path) < 2:
            raise ValueError
        name = unquote(parts.path[1:], errors="strict")
    except ValueError:
        raise ValueError(
            "a Redis URL has the form redis://[user:password@]host[:port]/name[?db=number], "
            "with special characters percent-encoded"
        ) from None
    username, password = (text and unquote(text) for text in (parts.username, parts.password))
    secure = parts.scheme == "rediss"
    return Account(parts.hostname, port, secure, db, username or None, password or None), name


def head_key(name: str) -> str:
    # Escaped, as braces would put all chunks on one node, and colons could forge a chunk's key.
    return f"aiotensor:{quote(name)}"


class Run(NamedTuple):
    """Bytes of one value."""

    key: str | bytes
    start: int
    nbytes: int
    is_whole: bool


class Head(msgspec.Struct, frozen=True):
    """The value that publishes a generation of chunks."""

    layout: int
    generation: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    chunk_nbytes: Annotated[int, msgspec.Meta(gt=0)]

    @classmethod
    def decode(cls, value: bytes) -> "Head":
        try:
            if (layout := msgspec.json.decode(value, type=_Versioned).layout) != LAYOUT:
                raise FormatError(f"the Redis layout {layout} is unknown to this release")
            head = msgspec.json.decode(value, type=cls)
        except msgspec.MsgspecError:
            raise FormatError(
                "the object's key holds something that aiotensor did not write"
            ) from None
        check_chunk_count(head.count)
        return head

    @property
    def count(self) -> int:
        return -(-self.size // self.chunk_nbytes)

    def keys(self, name: str) -> list[str]:
        prefix = chunk_prefix(name, self.generation)
        return [f"{prefix}{number}" for number in range(self.count)]

    def runs(self, name: str, offset: int, nbytes: int) -> Iterator[Run]:
        prefix, end = chunk_prefix(name, self.generation), offset + nbytes
        while offset < end:
            number, start = divmod(offset, self.chunk_nbytes)
            length = min(self.chunk_nbytes, self.size - number * self.chunk_nbytes)
            taken = min(length - start, end - offset)
            yield Run(f"{prefix}{number}", start, taken, taken == length)
            offset += taken


class _Versioned(msgspec.Struct):
    layout: int


def chunk_prefix(name: str, generation: str) -> str:
    return f"{head_key(name)}:{generation}:"


def check_chunk_count(count: int) -> None:
    if count > MAX_CHUNKS:
        raise LimitError(f"the object has over {MAX_CHUNKS:,} chunks; raise chunk_nbytes")
