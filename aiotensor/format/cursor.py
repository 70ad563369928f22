"""Reading consecutive binary fields from an object, or from bytes in memory."""

import struct
from typing import Any, TypeVar

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.parsing import ObjectInfo, ParseSteps, Span

T = TypeVar("T")

_MIN_READ_AHEAD_NBYTES = 16 << 10
_MAX_READ_AHEAD_NBYTES = 4 << 20


class Cursor:
    """A read position in an object, with a read-ahead buffer.

    The methods that read are generators, to be called with `yield from` in a parser. They yield a
    `Span` when the buffer runs out. The read-ahead doubles as long as little is skipped between
    reads, and returns to its minimum after a long skip, such as over a large tensor.
    """

    def __init__(self, stored: ObjectInfo) -> None:
        self.position = 0
        self.size = stored.size
        self._buffer = stored.head
        self._buffer_offset = 0
        self._read_ahead_nbytes = _MIN_READ_AHEAD_NBYTES

    @classmethod
    def from_bytes(cls, data: bytes) -> "Cursor":
        """Return a cursor over bytes in memory. It never yields, so use it with `run_in_memory`."""
        return cls(ObjectInfo("", len(data), data))

    def skip(self, nbytes: int) -> int:
        """Advance by `nbytes` without reading, and return the position before the move."""
        if not 0 <= nbytes <= self.size - self.position:
            raise FormatError("the file is cut short or damaged: a field runs past its end")
        self.position += nbytes
        return self.position - nbytes

    def read(self, nbytes: int) -> ParseSteps[bytes]:
        start = self.skip(nbytes)
        buffer_end = self._buffer_offset + len(self._buffer)
        if self.position > buffer_end:
            limits.check("the size of a field", nbytes, limits.INDEX_NBYTES)
            is_near = start - buffer_end < 16 * _MIN_READ_AHEAD_NBYTES
            doubled = min(2 * self._read_ahead_nbytes, _MAX_READ_AHEAD_NBYTES)
            self._read_ahead_nbytes = doubled if is_near else _MIN_READ_AHEAD_NBYTES
            self._buffer = yield Span(
                start, min(max(nbytes, self._read_ahead_nbytes), self.size - start)
            )
            self._buffer_offset = start
        return self._buffer[start - self._buffer_offset : self.position - self._buffer_offset]

    def buffered(self) -> tuple[bytes, int]:
        """Return the read-ahead buffer, and the index in it of the current position."""
        return self._buffer, self.position - self._buffer_offset

    def unpack(self, layout: str) -> ParseSteps[tuple[Any, ...]]:
        """Read the fields of a `struct` format string, little-endian and without padding."""
        return struct.unpack(f"<{layout}", (yield from self.read(struct.calcsize(f"<{layout}"))))

    def read_prefixed(self, length_layout: str) -> ParseSteps[bytes]:
        """Read a length in the `struct` format `length_layout`, and return that many bytes."""
        (nbytes,) = yield from self.unpack(length_layout)
        return (yield from self.read(nbytes))


def run_in_memory(steps: ParseSteps[T]) -> T:
    """Run parse steps that need no more bytes than they have, and return their result."""
    try:
        request = next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError(f"asked for {request}")


def decode_name(data: bytes) -> str:
    """Decode UTF-8 text from a file, or raise `FormatError`."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise FormatError(f"the name {data[:80]!r} is not UTF-8") from None
