"""A strided view of stored elements: a slice of a tensor, or a tensor of a shared storage."""

import math
from collections.abc import Iterator, Sequence
from typing import Self, TypeAlias

from msgspec import Struct

Corner: TypeAlias = tuple[int, ...]
Ranges: TypeAlias = tuple[range, ...]
"""The elements that a slice takes along each dimension."""


class View(Struct, frozen=True, gc=False):
    """Element (i, j, ...) is at `offset + i * strides[0] + j * strides[1] + ...`.

    No stride is negative.
    """

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def row_major(cls, shape: tuple[int, ...]) -> Self:
        return cls(0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow one another in row-major order."""
        expected = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    def sliced(self, ranges: Sequence[range]) -> "View":
        pairs = list(zip(ranges, self.strides, strict=True))
        return View(
            self.offset + sum(taken.start * stride for taken, stride in pairs),
            tuple(map(len, ranges)),
            tuple(taken.step * stride if len(taken) > 1 else 0 for taken, stride in pairs),
        )

    def runs(self, gap: int) -> Iterator[tuple[int, int]]:
        """Ranges of elements that cover it, leaving out only holes of over `gap` elements."""
        if self.span <= gap + 2:
            yield self.offset, self.offset + self.span
            return
        axis = self._outer_axis()
        row = self._narrowed(axis, 0, 1)
        hole = self.strides[axis] - row.span  # negative where rows overlap, as no slice's do
        if hole < 0 or (hole <= gap and row._is_one_run(gap)):
            yield self.offset, self.offset + self.span
        else:
            for position in range(self.shape[axis]):
                yield from self._narrowed(axis, position, position + 1).runs(gap)

    def _is_one_run(self, gap: int) -> bool:
        return next(self.runs(gap))[1] == self.offset + self.span

    def within(self, start: int, stop: int, corner: Corner) -> Iterator[tuple[Corner, "View"]]:
        """Its rectangular parts whose elements lie in [start, stop), each with its corner."""
        if self.offset >= stop or self.offset + self.span <= start:
            return
        if start <= self.offset and self.offset + self.span <= stop:
            yield corner, self
            return
        axis = self._outer_axis()
        stride, length = self.strides[axis], self.shape[axis]
        row_span = self.span - (length - 1) * stride

        def rows_starting_before(element: int) -> int:
            return min(max(-((self.offset - element) // stride), 0), length)

        position, last = rows_starting_before(start - row_span + 1), rows_starting_before(stop)
        inside = range(rows_starting_before(start), rows_starting_before(stop - row_span + 1))
        while position < last:
            end = inside.stop if position in inside else position + 1
            moved = (*corner[:axis], corner[axis] + position, *corner[axis + 1 :])
            yield from self._narrowed(axis, position, end).within(start, stop, moved)
            position = end

    def _outer_axis(self) -> int:
        return max(range(len(self.shape)), key=lambda a: self.strides[a] * (self.shape[a] > 1))

    def _narrowed(self, axis: int, start: int, stop: int) -> "View":
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return View(self.offset + start * self.strides[axis], shape, self.strides)
