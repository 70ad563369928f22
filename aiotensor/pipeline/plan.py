"""Read planning: from the tensors wanted to a few large reads."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from aiotensor.format.manifest import TensorEntry

_MERGED_GAP_NBYTES = 32 << 10  # cheaper to fetch and drop than another request
_IN_PLACE_NBYTES = 2 << 20  # below this, a copy is cheaper than a read of its own
_PIECES_PER_BATCH = 1024  # keeps a worker's job, and so a cancellation, to milliseconds


class Target(Struct, eq=False, gc=False):
    """A tensor that is wanted."""

    name: str
    entry: TensorEntry
    dtype: str
    in_place: bool = False
    """Whether the stored bytes can be received straight into the tensor."""
    on_host: bool = False
    """A NumPy value in a tree, which stays on the CPU whatever the device."""
    tensor: Any = None
    """Allocated by the materializer, when the first bytes are due."""


class Piece(Struct, gc=False):
    """Whole chunks of one tensor; `start` counts from the start of its extent."""

    target: Target
    start: int
    nbytes: int
    padding: int
    is_first: bool
    is_last: bool

    @property
    def offset(self) -> int:
        return self.target.entry.extent.offset + self.start


class Batch(Struct, eq=False):
    """One read, and the unit that moves through the stages."""

    source: str
    offset: int
    nbytes: int
    pieces: list[Piece]
    in_place: bool
    """Received into its one piece's tensor, rather than into a staging buffer."""
    data_nbytes: int
    """What it adds to the progress."""
    opened_nbytes: int
    """The size of the tensors that start in it."""


def plan(targets: Iterable[Target], batch_nbytes: int) -> list[Batch]:
    """Batches in file order, of at most `batch_nbytes` unless one chunk is larger."""
    batches: list[Batch] = []
    for target in sorted(targets, key=_file_order):
        for piece in _pieces(target, batch_nbytes):
            is_large = piece.nbytes >= min(_IN_PLACE_NBYTES, batch_nbytes // 2)
            in_place = target.in_place and is_large and not piece.padding
            if in_place or not batches or not _joins(batches[-1], piece, batch_nbytes):
                source = target.entry.extent.source
                batches.append(Batch(source, piece.offset, 0, [], in_place, 0, 0))
            _add(batches[-1], piece)
    return batches


def _file_order(target: Target) -> tuple[str, int, int]:
    extent = target.entry.extent
    return extent.source, extent.offset, extent.nbytes


def _pieces(target: Target, batch_nbytes: int) -> Iterator[Piece]:
    extent = target.entry.extent
    unit = extent.chunk_nbytes or 64
    step = max(unit, batch_nbytes - batch_nbytes % unit)
    start = 0
    # The padding must fit as well, or the buffer would be of the next size up.
    while extent.nbytes - start > unit and extent.nbytes - start + extent.padding > step:
        nbytes = min(step, (extent.nbytes - start - 1) // unit * unit)
        yield Piece(target, start, nbytes, 0, start == 0, False)
        start += nbytes
    yield Piece(target, start, extent.nbytes - start, extent.padding, start == 0, True)


def _joins(batch: Batch, piece: Piece, batch_nbytes: int) -> bool:
    # A tensor of several pieces starts a batch, so a stream can pause before any such tensor.
    if batch.in_place or (piece.is_first and not piece.is_last):
        return False
    if len(batch.pieces) == _PIECES_PER_BATCH or batch.source != piece.target.entry.extent.source:
        return False
    if not piece.nbytes:
        return piece.target.entry.nbytes + batch.opened_nbytes <= batch_nbytes
    gap = piece.offset - batch.offset - batch.nbytes
    end = piece.offset + piece.nbytes + piece.padding
    return (
        batch.nbytes > 0 and 0 <= gap <= _MERGED_GAP_NBYTES and end - batch.offset <= batch_nbytes
    )


def _add(batch: Batch, piece: Piece) -> None:
    batch.pieces.append(piece)
    batch.data_nbytes += piece.nbytes
    if piece.nbytes:
        batch.nbytes = piece.offset + piece.nbytes + piece.padding - batch.offset
    if piece.is_first:
        batch.opened_nbytes += piece.target.entry.nbytes
