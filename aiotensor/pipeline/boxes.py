"""A run of elements of a row-major tensor, as a few rectangular parts of it.

This is how a batch reaches a strided tensor of any size without a whole copy of it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Box: TypeAlias = tuple[slice, ...]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """At most two boxes a dimension, which in order cover the elements [start, stop)."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:
            end = min(row, stop - index * row)
            for inner in boxes(shape[1:], within, end):
                yield (slice(index, index + 1), *inner)
            start = index * row + end
        else:
            yield (slice(index, stop // row), *(slice(0, length) for length in shape[1:]))
            start = stop // row * row
