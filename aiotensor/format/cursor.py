"""Reading fields in order from a header that is spread through a file, or held in memory."""

import struct
from typing import Any, TypeVar

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.parsing import ObjectInfo, ParseSteps, Span

T = TypeVar("T")

_LEAST_AHEAD_NBYTES = 16 << 10
_MOST_AHEAD_NBYTES = 4 << 20


class Cursor:
    """Reads further ahead for as long as little is skipped."""

    def __init__(self, stored: ObjectInfo) -> None:
        self.position = 0
        self.size = stored.size
        self._block = stored.head
        self._block_offset = 0
        self._ahead_nbytes = _LEAST_AHEAD_NBYTES

    @classmethod
    def over(cls, data: bytes) -> "Cursor":
        """One that never asks for anything: see `at_once`."""
        return cls(ObjectInfo("", len(data), data))

    def skip(self, nbytes: int) -> int:
        """Gives where the skipped bytes start."""
        if not 0 <= nbytes <= self.size - self.position:
            raise FormatError("the file is cut short or damaged: a field runs past its end")
        self.position += nbytes
        return self.position - nbytes

    def read(self, nbytes: int) -> ParseSteps[bytes]:
        start = self.skip(nbytes)
        block_end = self._block_offset + len(self._block)
        if self.position > block_end:
            limits.check("the size of a field", nbytes, limits.INDEX_NBYTES)
            is_near = start - block_end < 16 * _LEAST_AHEAD_NBYTES
            ahead = min(2 * self._ahead_nbytes, _MOST_AHEAD_NBYTES)
            self._ahead_nbytes = ahead if is_near else _LEAST_AHEAD_NBYTES
            self._block = yield Span(start, min(max(nbytes, self._ahead_nbytes), self.size - start))
            self._block_offset = start
        return self._block[start - self._block_offset : self.position - self._block_offset]

    def unpack(self, layout: str) -> ParseSteps[tuple[Any, ...]]:
        """Little-endian, with no padding."""
        return struct.unpack(f"<{layout}", (yield from self.read(struct.calcsize(f"<{layout}"))))

    def sized(self, length_layout: str) -> ParseSteps[bytes]:
        """A length, and then that many bytes."""
        (nbytes,) = yield from self.unpack(length_layout)
        return (yield from self.read(nbytes))


def at_once(steps: ParseSteps[T]) -> T:
    """The result of steps that have all their bytes already."""
    try:
        need = next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError(f"asked for {need}")


def text_of(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise FormatError(f"the name {data[:80]!r} is not UTF-8") from None
