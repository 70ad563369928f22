"""The data model of a load: targets and parts, and the pieces and batches that fetch them.

The docstring of `aiotensor.pipeline.load` shows how the four relate. A load can have hundreds of
thousands of targets, parts and pieces, so those classes set `gc=False`: a pass of the garbage
collector over that many objects would stall the event loop.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from aiotensor.core.threads import ThreadPool
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import TAG_NBYTES, Extent, Kind, TensorEntry, Tile
from aiotensor.format.view import Ranges, View
from aiotensor.pipeline.budget import Allocator
from aiotensor.pipeline.load.chunks import ChunkReader


class Target(Struct, eq=False, gc=False):
    """A tensor to fill, and how far the load has got with it."""

    name: str
    stored_dtype: str
    dtype: str
    """The dtype of the result, which differs from `stored_dtype` if the tensor is cast."""
    shape: tuple[int, ...]
    """The shape of the result, after any slicing."""
    nbytes: int
    """The size of `shape` in the stored dtype."""
    device: Any = None
    """Where the tensor goes. The pipeline does not look at it."""
    takes_raw_bytes: bool = False
    """True if stored bytes can be copied as they are: it is uncast, contiguous and on the CPU."""
    kind: Kind = "tensor"
    tensor: Any = None
    """None until the materializer allocates it, unless a tensor was supplied."""
    is_user_tensor: bool = False
    """True if the application owns `tensor`. Only bytes that passed the checks may go into it."""
    applies_options: bool = False
    """True if options such as `transform` and `framework` apply to this tensor."""
    is_touched: bool = False
    """True once the materializer may have written to a tensor that was supplied."""
    pending_batches: int = 0
    """The number of unfinished batches that this target depends on."""
    last_batch: int = -1
    """The number of the last batch in the plan that this target depends on."""
    is_ready: bool = False
    """True once the tensor is complete and checked, and may be handed to the caller."""
    is_file: bool = False
    """True if the target is a companion file, which messages must not call a tensor."""

    @classmethod
    def of_file(cls, name: str, entry: TensorEntry) -> "Target":
        return cls(name, entry.dtype, entry.dtype, entry.shape, entry.nbytes, is_file=True)


class Part(Struct, gc=False):
    """The bytes of one extent that one target needs, from the first needed element to the last."""

    target: Target
    extent: Extent
    start: int
    """Counted from the start of the extent."""
    nbytes: int
    """Zero for a target that is all zeros, or has no elements."""
    tile: Tile | None = None
    """How the elements map into the target. None if the bytes are the whole target, in order."""
    position: int | None = 0
    """Where the bytes start in the target's memory, or None if they are not one run of it."""


class Piece(Struct, gc=False):
    """A range of one extent that one batch reads. It is whole chunks, if those are checked."""

    extent: Extent
    start: int
    """Counted from the start of the extent."""
    nbytes: int
    padding: int
    """The bytes after the piece that are read with it, and must be zero."""
    parts: Sequence[Part]
    """The parts that need bytes from this piece."""
    name: str
    """The tensor to name in error messages."""

    @property
    def offset(self) -> int:
        """Where the piece starts in its object."""
        return self.extent.offset + self.start

    @property
    def label(self) -> str:
        """What an error message calls the piece's tensor or file."""
        is_file = any(part.target.is_file for part in self.parts)
        return f"{'file' if is_file else 'tensor'} {self.name!r}"


class Batch(Struct, eq=False):
    """One read from one object, and the unit that moves through the stages."""

    number: int
    """The position of the batch in the plan."""
    source: str
    """The object to read, named as in `Extent.source`."""
    offset: int
    in_place: bool
    """True if the batch is one piece that is read, or decrypted, straight into its tensor."""
    nbytes: int = 0
    """The length of the read, including padding and any gaps between the pieces."""
    pieces: list[Piece] = []
    targets: list[Target] = []
    """The targets that are not ready until this batch has finished."""
    headroom: int = 0
    """How far into the staging buffer ciphertext is received. Zero if the batch is not encrypted.

    The cipher refuses overlapping input and output, so each chunk is decrypted to a position this
    many bytes earlier, or into the tensor if the batch is in place.
    """
    decoded_nbytes: int = 0
    """The size of the pieces that have a decoder, once they are decoded."""
    follows: int | None = None
    """The batch that must be verified first, because one checksum runs over both batches."""
    data_nbytes: int = 0
    """The total size of the pieces, which is what the batch adds to the reported progress."""
    started_nbytes: int = 0
    """The total size of the targets for which this is the first batch."""
    chunks: ChunkReader | None = None
    """The reads of a batch whose pieces are coded. Its `offset` and `nbytes` are then logical."""

    @property
    def stored_nbytes(self) -> int:
        """How many bytes are fetched."""
        return self.chunks.nbytes if self.chunks else self.nbytes

    @property
    def lease_nbytes(self) -> int:
        """The memory that the batch needs from the budget."""
        if self.chunks:
            return self.chunks.nbytes + (0 if self.in_place else self.nbytes)
        cipher_nbytes = self.headroom + TAG_NBYTES if self.headroom else 0
        return self.nbytes + cipher_nbytes + self.decoded_nbytes


class Materializer(Protocol):
    """Turns verified bytes into tensors. `aiotensor.tensors` implements it with torch.

    `allocate` and `materialize` block, and are called from several threads at once.
    """

    @property
    def allocator(self) -> Allocator:
        """The allocator for staging buffers, which are pinned if the tensors go to a GPU."""

    async def prepare(
        self, targets: Sequence[Target], workers: ThreadPool, *, is_stream: bool
    ) -> None:
        """Wait for the work that the application has queued on a GPU, before the first batch."""

    async def wait_writable(self, batch: Batch, workers: ThreadPool) -> None:
        """Wait until `materialize` can write to the batch's targets without waiting for a GPU."""

    async def wait_finished(self) -> None:
        """Wait for the GPU work that the request's `finish` has queued so far."""

    def allocate(self, *targets: Target) -> None:
        """Allocate the tensor of each target that does not have one yet."""

    def memory_of(self, piece: Piece) -> memoryview:
        """Return the memory where an in-place piece belongs in its allocated tensor.

        This is called on the event loop, so it must be quick.
        """

    def materialize(self, batch: Batch, data: memoryview) -> None:
        """Copy a staged batch from `data` into its targets, allocating them if necessary.

        The copies are complete when this returns, so the caller may reuse `data`.
        """


class ReadRequest:
    """The targets of one call, their parts and, after planning, the batches that fetch them.

    A request is built in a worker, because that takes time for each tensor. If it has no
    materializer, the bytes are only checked and no tensors are created, as in `verify`.
    """

    materializer: Materializer | None = None
    finish: Callable[[list[Target]], None] | None = None
    """Called in a worker with targets that have all their bytes, before they are marked ready."""

    def __init__(self) -> None:
        self.targets: list[Target] = []
        self.parts: list[Part] = []
        self.batches: list[Batch] = []

    def add(
        self, target: Target, entry: TensorEntry, ranges: Ranges | None, *, is_strided: bool = False
    ) -> None:
        """Add a target, and the parts that fill it from `entry`.

        `ranges` is the slice to take, or None for the whole tensor. `is_strided` is True if the
        target's own memory is not contiguous.
        """
        self.targets.append(target)
        if entry.is_meta or not target.nbytes:
            self.parts.append(Part(target, entry.extent, 0, 0))
        elif ranges is None and not entry.tiles and not is_strided:
            self.parts.append(Part(target, entry.extent, 0, entry.nbytes))
        else:
            itemsize = ITEMSIZE[entry.dtype]
            tiles = entry.as_tiles() if ranges is None else _slice_tiles(entry.as_tiles(), ranges)
            for tile in tiles:
                view = tile.view
                first = None if is_strided else _first_of_run(tile, target.shape)
                is_whole = first == 0 and view.shape == target.shape
                position = None if first is None else first * itemsize
                start, nbytes = view.offset * itemsize, view.span * itemsize
                self.parts.append(
                    Part(target, tile.extent, start, nbytes, None if is_whole else tile, position)
                )

    def targets_in_order(self) -> list[Target]:
        """Return the targets in the order of their parts, which planning may have changed."""
        return list(dict.fromkeys(part.target for part in self.parts))

    def allocate_in_place(self) -> None:
        """Allocate the tensors of all in-place batches at once, for a call that keeps them all.

        This saves the transfer one round trip to a worker for each tensor. It is skipped if there
        is a `finish` function, which may replace or drop each tensor as it completes.
        """
        if self.materializer and not self.finish:
            targets = (batch.pieces[0].parts[0].target for batch in self.batches if batch.in_place)
            self.materializer.allocate(*dict.fromkeys(targets))

    def drop_tensors(self) -> None:
        for target in self.targets:
            target.tensor = None


def _first_of_run(tile: Tile, shape: tuple[int, ...]) -> int | None:
    """Return the flat index at which a tile starts in a contiguous tensor of `shape`.

    Returns None unless the tile's stored elements are one unchanged run of that tensor, as the
    rows that one rank saved are.
    """
    if tile.is_conj or tile.is_neg or not tile.view.is_dense:
        return None
    if tile.view.shape == shape:
        return 0
    strides = View.row_major(shape).strides
    if not View(0, tile.view.shape, strides).is_dense:
        return None
    return sum(index * stride for index, stride in zip(tile.corner, strides, strict=True))


def _slice_tiles(tiles: Sequence[Tile], ranges: Ranges) -> Iterator[Tile]:
    """Yield the part of each tile that lies within `ranges`, leaving out tiles that have none.

    The corner of a yielded tile is its position in the slice, not in the whole tensor.
    """
    for tile in tiles:
        inside, corner = [], []
        for wanted, first, length in zip(ranges, tile.corner, tile.view.shape, strict=True):
            # `before` counts the selected indices that come before this tile, in this dimension.
            before = len(range(wanted.start, min(first, wanted.stop), wanted.step))
            start = wanted.start + before * wanted.step - first
            inside.append(range(start, min(wanted.stop - first, length), wanted.step))
            corner.append(before)
        if all(inside):
            view = tile.view.sliced(inside)
            yield Tile(tile.extent, view, tuple(corner), tile.is_conj, tile.is_neg)
