"""Redis URLs, and the keys and values that hold an object.

An object has one head and any number of chunks:

- `aiotensor:<name>` is the head: JSON that names the current generation and its size.
- `aiotensor:<name>:<generation>:<n>` is chunk `n` of that generation, counted from 0.

A generation is the set of chunks that one save wrote, under a random ID that also serves as the
object's version. In this package a chunk is one Redis value of `chunk_nbytes`. It is unrelated to
the chunks in which a checkpoint is checksummed and encrypted.

docs/stores.md specifies this layout, and stored objects rely on it: do not change it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import msgspec

from aiotensor.core.errors import FormatError, LimitError

LAYOUT_VERSION = 1
MAX_CHUNKS = 4_000_000
COMMITS_KEY = "aiotensor::commits"  # no object has the empty name, so none has this prefix


@dataclass(frozen=True)
class ConnectionInfo:
    """The server, database and credentials that a URL names."""

    host: str
    port: int
    uses_tls: bool
    db: int
    username: str | None
    password: str | None = field(repr=False)


def parse_url(url: str) -> tuple[ConnectionInfo, str]:
    """Return the connection details and the object's name. Errors never quote the URL."""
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
    username = unquote(parts.username) if parts.username else None
    password = unquote(parts.password) if parts.password else None
    uses_tls = parts.scheme == "rediss"
    return ConnectionInfo(parts.hostname, port, uses_tls, db, username, password), name


def head_key(name: str) -> str:
    # The name is escaped. Braces would form a hash tag, which puts all chunks on one node of a
    # cluster, and colons could make a head's key equal to the key of another object's chunk.
    return f"aiotensor:{quote(name)}"


def journal_key(name: str) -> str:
    # The hash tag gives this key the head's slot. The prefix is that of the chunks, so a user who
    # may write the chunks may write this key too.
    return f"{head_key(name)}:{{{head_key(name)}}}:journal"


def records_key(name: str) -> str:
    """Return the key of the records of the sharded and pruning saves to `name`."""
    return f"{head_key(name)}:saves"


class ValueRange(NamedTuple):
    """A byte range within one Redis value, which one GET or GETRANGE reads."""

    key: str | bytes
    start: int
    nbytes: int
    is_whole_value: bool


class Head(msgspec.Struct, frozen=True):
    """The value that publishes a generation of chunks. It is stored as JSON, with these names."""

    layout: int
    generation: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    chunk_nbytes: Annotated[int, msgspec.Meta(gt=0)]

    @classmethod
    def decode(cls, value: bytes) -> "Head":
        """Parse and validate a stored head, or raise `FormatError` or `LimitError`."""
        try:
            layout = msgspec.json.decode(value, type=_Versioned).layout
            if layout != LAYOUT_VERSION:
                raise FormatError(f"the Redis layout {layout} is unknown to this release")
            head = msgspec.json.decode(value, type=cls)
        except msgspec.MsgspecError:
            raise FormatError(
                "the object's key holds something that aiotensor did not write"
            ) from None
        check_chunk_count(head.chunk_count)
        return head

    @property
    def chunk_count(self) -> int:
        return -(-self.size // self.chunk_nbytes)

    def chunk_keys(self, name: str) -> list[str]:
        """Return the keys of all the chunks of the object `name`."""
        prefix = chunk_prefix(name, self.generation)
        return [f"{prefix}{number}" for number in range(self.chunk_count)]

    def value_ranges(self, name: str, offset: int, nbytes: int) -> Iterator[ValueRange]:
        """Yield, in order, the ranges of chunks that hold `nbytes` of the object from `offset`."""
        prefix, end = chunk_prefix(name, self.generation), offset + nbytes
        while offset < end:
            number, start = divmod(offset, self.chunk_nbytes)
            length = min(self.chunk_nbytes, self.size - number * self.chunk_nbytes)
            taken = min(length - start, end - offset)
            yield ValueRange(f"{prefix}{number}", start, taken, taken == length)
            offset += taken


class _Versioned(msgspec.Struct):
    """A head's layout version alone. It is decoded first, because other fields may differ."""

    layout: int


def chunk_prefix(name: str, generation: str) -> str:
    """Return the start of a generation's keys. A chunk's number completes its key."""
    return f"{head_key(name)}:{generation}:"


def check_chunk_count(count: int) -> None:
    if count > MAX_CHUNKS:
        raise LimitError(f"the object has over {MAX_CHUNKS:,} chunks; raise chunk_nbytes")
