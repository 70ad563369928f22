"""What a call wants read: tensors to fill, and the stored bytes that each is made of."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import TAG_NBYTES, Extent, Kind, TensorEntry, Tile
from aiotensor.format.view import Ranges
from aiotensor.pipeline.budget import Allocator


class Target(Struct, eq=False, gc=False):
    """A tensor that is wanted."""

    name: str
    stored_dtype: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    """In its stored dtype."""
    device: Any = None
    takes_raw_bytes: bool = False
    """Whether its memory takes the stored bytes as they are."""
    kind: Kind = "tensor"
    tensor: Any = None
    """Unless given, allocated by the materializer when the first bytes are due."""
    is_user_tensor: bool = False
    """The caller's own memory, which gets only bytes that have been checked."""
    applies_options: bool = False
    """Whether the options that shape tensors apply to it."""
    is_touched: bool = False
    pending: int = 0
    """The batches that it still waits for."""
    last_batch: int = -1
    is_ready: bool = False


class Part(Struct, gc=False):
    """The bytes of an extent that a target needs, from its first element to its last."""

    target: Target
    extent: Extent
    start: int
    nbytes: int
    """Zero for a target that is all zeros, or has no elements."""
    tile: Tile | None = None
    """None if the bytes are the whole target, in order."""


class Piece(Struct, gc=False):
    """Whole chunks of one extent; `start` counts from the start of that."""

    extent: Extent
    start: int
    nbytes: int
    padding: int
    parts: Sequence[Part]
    """Those that need bytes of it."""
    name: str
    """A tensor to name in messages."""

    @property
    def offset(self) -> int:
        return self.extent.offset + self.start


class Batch(Struct, eq=False):
    """One read, and the unit that moves through the stages."""

    number: int
    source: str
    offset: int
    in_place: bool
    """Its one piece goes straight into its one tensor, from the store or from the cipher."""
    nbytes: int = 0
    pieces: list[Piece] = []
    targets: list[Target] = []
    """Those that wait for it."""
    headroom: int = 0
    """Ciphertext is received this far into the buffer, and decrypted towards its start."""
    decoded_nbytes: int = 0
    follows: int | None = None
    """The batch that a running checksum must be given before this one."""
    data_nbytes: int = 0
    """What it adds to the progress."""
    opened_nbytes: int = 0
    """The size of the tensors that start in it."""

    @property
    def lease_nbytes(self) -> int:
        spare = self.headroom and self.headroom + TAG_NBYTES
        return self.nbytes + spare + self.decoded_nbytes


class Materializer(Protocol):
    """Turns verified bytes into tensors. Called in worker threads."""

    @property
    def allocator(self) -> Allocator:
        """Makes the staging buffers that suit it."""

    def allocate(self, *targets: Target) -> None:
        """Give each target its tensor, unless it has one."""

    def memory_of(self, piece: Piece) -> memoryview:
        """The place of a piece in its one, allocated tensor. Quick enough for the loop."""

    def materialize(self, batch: Batch, data: memoryview) -> None:
        """Copy a staged batch to its tensors. On return `data` is free and they are ready."""


class ReadRequest:
    """Made and filled in a worker. Without a materializer the bytes are only checked."""

    materializer: Materializer | None = None
    finish: Callable[[list[Target]], None] | None = None
    """Called in a worker with the targets that have all their bytes."""

    def __init__(self) -> None:
        self.targets: list[Target] = []
        self.parts: list[Part] = []
        self.batches: list[Batch] = []

    def add(
        self, target: Target, entry: TensorEntry, ranges: Ranges | None, *, is_strided: bool = False
    ) -> None:
        """`is_strided` says that the target's own elements do not follow one another."""
        self.targets.append(target)
        if entry.is_meta or not target.nbytes:
            self.parts.append(Part(target, entry.extent, 0, 0))
        elif ranges is None and not entry.tiles and not is_strided:
            self.parts.append(Part(target, entry.extent, 0, entry.nbytes))
        else:
            width = ITEMSIZE[entry.dtype]
            for tile in entry.as_tiles() if ranges is None else _sliced(entry.as_tiles(), ranges):
                view = tile.view
                is_whole = view.shape == target.shape and view.is_dense
                is_plain = is_whole and not (is_strided or tile.is_conj or tile.is_neg)
                start, nbytes = view.offset * width, view.span * width
                self.parts.append(
                    Part(target, tile.extent, start, nbytes, None if is_plain else tile)
                )

    def targets_in_order(self) -> list[Target]:
        return list(dict.fromkeys(part.target for part in self.parts))

    def allocate_in_place(self) -> None:
        """Now, for a call that keeps every tensor anyway: it saves a hop each."""
        if self.materializer and not self.finish:
            targets = (batch.pieces[0].parts[0].target for batch in self.batches if batch.in_place)
            self.materializer.allocate(*dict.fromkeys(targets))

    def drop_tensors(self) -> None:
        for target in self.targets:
            target.tensor = None


def _sliced(tiles: Sequence[Tile], ranges: Ranges) -> Iterator[Tile]:
    """What the ranges take of each tile, with its corner in the slice."""
    for tile in tiles:
        inside, corner = [], []
        for taken, first, length in zip(ranges, tile.corner, tile.view.shape, strict=True):
            before = len(range(taken.start, min(first, taken.stop), taken.step))
            start = taken.start + before * taken.step - first
            inside.append(range(start, min(taken.stop - first, length), taken.step))
            corner.append(before)
        if all(inside):
            view = tile.view.sliced(inside)
            yield Tile(tile.extent, view, tuple(corner), tile.is_conj, tile.is_neg)
