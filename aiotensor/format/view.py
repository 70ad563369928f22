"""Strided views of stored elements.

A view describes a slice of a stored tensor, or one of several tensors that share a storage. All
offsets, strides and ranges in this module count elements, not bytes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Self, TypeAlias

from msgspec import Struct

Corner: TypeAlias = tuple[int, ...]
"""The index of a rectangular part's first element within the whole tensor."""
Ranges: TypeAlias = tuple[range, ...]
"""The indices that a slice selects along each dimension."""


class View(Struct, frozen=True, gc=False):
    """The positions of a tensor's elements in a flat array.

    Element (i, j, ...) is at `offset + i * strides[0] + j * strides[1] + ...`. No stride is
    negative.
    """

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def row_major(cls, shape: tuple[int, ...]) -> Self:
        """Return the view of a contiguous tensor that starts at element 0."""
        return cls(0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def span(self) -> int:
        """The number of stored elements from the view's first to its last, including holes."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        """True if the view is contiguous: its elements are in row-major order, without holes."""
        expected = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    def sliced(self, ranges: Sequence[range]) -> "View":
        """Return the view of the elements that `ranges` selects."""
        pairs = list(zip(ranges, self.strides, strict=True))
        return View(
            self.offset + sum(taken.start * stride for taken, stride in pairs),
            tuple(map(len, ranges)),
            tuple(taken.step * stride if len(taken) > 1 else 0 for taken, stride in pairs),
        )

    def runs(self, gap: int) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) ranges of stored elements that together cover the view.

        A hole is a run of stored elements that are not in the view. The ranges skip a hole only if
        it is longer than `gap` elements.
        """
        if self.span <= gap + 2:
            yield self.offset, self.offset + self.span
            return
        axis = self._outer_axis()
        row = self._narrowed(axis, 0, 1)
        # The hole between rows is negative if they overlap, which never happens in a slice.
        hole = self.strides[axis] - row.span
        if hole < 0 or (hole <= gap and row._is_one_run(gap)):
            yield self.offset, self.offset + self.span
        else:
            for position in range(self.shape[axis]):
                yield from self._narrowed(axis, position, position + 1).runs(gap)

    def _is_one_run(self, gap: int) -> bool:
        return next(self.runs(gap))[1] == self.offset + self.span

    def within(self, start: int, stop: int, corner: Corner) -> Iterator[tuple[Corner, "View"]]:
        """Yield the rectangular parts of the view whose stored elements lie in [start, stop).

        `corner` is the position of this view in the whole tensor. Each part comes with its own
        position.
        """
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

        # Consecutive rows that lie wholly in the range are yielded together. A row that crosses
        # an end of the range is split further, along its own outer axis.
        position, last = rows_starting_before(start - row_span + 1), rows_starting_before(stop)
        inside = range(rows_starting_before(start), rows_starting_before(stop - row_span + 1))
        while position < last:
            end = inside.stop if position in inside else position + 1
            row_corner = (*corner[:axis], corner[axis] + position, *corner[axis + 1 :])
            yield from self._narrowed(axis, position, end).within(start, stop, row_corner)
            position = end

    def _outer_axis(self) -> int:
        """Return the axis with the largest stride, ignoring axes of length 1."""
        return max(range(len(self.shape)), key=lambda a: self.strides[a] * (self.shape[a] > 1))

    def _narrowed(self, axis: int, start: int, stop: int) -> "View":
        """Return the view of the indices [start, stop) along `axis`."""
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return View(self.offset + start * self.strides[axis], shape, self.strides)
