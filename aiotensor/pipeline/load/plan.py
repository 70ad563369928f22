"""Read planning: turns the parts that a call wants into a few large reads.

`plan_batches` visits each extent once, in the order in which the parts first need it:

1. It finds the byte ranges that the extent's parts need, widens them to whole chunks, and merges
   ranges that are close together.
2. It cuts those ranges into pieces that fit in a batch.
3. It gives a large piece that can go straight into its tensor an in-place batch of its own. Any
   other piece joins the last batch if it is near and fits, and otherwise starts a new batch.

Invariants:

- A batch is one contiguous range of one object. Its pieces are in file order and do not overlap,
  and either all of them are encrypted or none is.
- A piece never splits a chunk that has to be decrypted or verified.
- A batch leases at most `batch_nbytes`, unless one indivisible piece needs more. A single chunk is
  indivisible, and so is an extent that has a decoder.
- Coded extents are planned by their logical offsets. Their batches then get the reads of their
  stored chunks, which may be in several objects, and lease up to `batch_nbytes` more for those.
- Bytes of one extent are fetched once, however many targets need them.
- An extent with one checksum over all of it is read whole when verifying. Its batches are chained
  by `Batch.follows`, and all its targets depend on the last of them.
- Every target depends on at least one batch, even if it has no bytes to read. Its `pending_batches`
  is the number of batches that list it.

Planning does no I/O and runs in a worker. Its loops run once for each tensor, so they must be fast.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from aiotensor.format import limits
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import TAG_NBYTES, Extent
from aiotensor.pipeline.load.chunks import ChunkReader, chunk_ranges, layers_of
from aiotensor.pipeline.load.request import Batch, Part, Piece, Target

# Fetching and discarding a gap of up to this size is cheaper than another request.
_MERGED_GAP_NBYTES = 32 << 10
# Larger gaps are accepted within one strided tensor, which may have thousands of them.
_STRIDED_GAP_NBYTES = 256 << 10
# For a smaller piece, a copy from a shared staging buffer is cheaper than a request of its own.
_MIN_IN_PLACE_NBYTES = 2 << 20
# Keeps a worker's job to milliseconds. A cancellation has to wait for that job.
_MAX_PIECES_PER_BATCH = 1024
# Where there are no chunks, cuts are at multiples of this, so that no element is split.
_ALIGNMENT = 64
# Tensors below this size may take the planner's fast path.
_SMALL_NBYTES = 256 << 10

_FILE_POSITION = attrgetter("extent.source", "extent.offset", "start", "nbytes")


def in_file_order(parts: Sequence[Part]) -> list[Part]:
    """Sort the parts by where their targets start, so that few targets are unfinished at a time."""
    first_parts = {part.target: part for part in reversed(parts)}
    if len(first_parts) == len(parts):
        return sorted(parts, key=_FILE_POSITION)
    return sorted(parts, key=lambda part: _FILE_POSITION(first_parts[part.target]))


def plan_batches(
    parts: Sequence[Part], batch_nbytes: int, *, verifying: bool, is_local: bool
) -> list[Batch]:
    """Return the batches that fetch `parts`, and record in each target which ones it depends on."""
    limits.check("the size of what is read", sum(part.nbytes for part in parts), limits.READ_NBYTES)
    # Group the parts by extent, or by target if they are empty. Most extents have only one part,
    # so the first is kept apart from any later ones, to avoid creating a list for each tensor.
    first_parts: dict[Extent | Target, Part] = {}
    later_parts: dict[Extent | Target, list[Part]] = {}
    for part in parts:
        part.target.pending_batches, part.target.last_batch = 0, -1
        key = part.extent if part.nbytes else part.target
        if first_parts.setdefault(key, part) is not part:
            later_parts.setdefault(key, []).append(part)
    coded = {part.extent for part in parts if part.extent.coding}
    read_nbytes = batch_nbytes
    if coded:  # a long chain of deltas can store more for a chunk than the chunk holds
        batch_nbytes = int(batch_nbytes / max(1, *map(_stored_per_byte, coded)))
    planner = _Planner(batch_nbytes, verifying, is_local)
    for key, part in first_parts.items():
        if key in later_parts or not planner.append_if_small(part):
            planner.add_extent([part, *later_parts.get(key, ())])
    for batch in planner.batches if coded else ():
        if batch.nbytes and batch.pieces[0].extent.coding:
            layers = (
                layer
                for piece in batch.pieces
                if piece.nbytes
                for chunk, _, _ in chunk_ranges(piece.extent, piece.start, piece.nbytes)
                for layer in layers_of(piece.extent, chunk)
            )
            batch.chunks = ChunkReader(layers, 2 * read_nbytes)
    return planner.batches


def _stored_per_byte(extent: Extent) -> float:
    """Return the most bytes that one byte of a chunk takes in the extent's file and its bases."""
    if not (extent.coding and extent.coding.base):
        return 1
    return max(
        sum(layer.nbytes for layer in layers_of(extent, chunk)) / (stop - start)
        for chunk, start, stop in chunk_ranges(extent, 0, extent.nbytes)
    )


class _Planner:
    """Builds the list of batches. Only the last batch can still be added to."""

    def __init__(self, batch_nbytes: int, verifying: bool, is_local: bool) -> None:
        # A local read costs no round trip, so all but small tensors can do without staging.
        threshold_nbytes = _SMALL_NBYTES if is_local else _MIN_IN_PLACE_NBYTES
        self._min_in_place_nbytes = min(threshold_nbytes, batch_nbytes // 2)
        self.batches: list[Batch] = []
        self._batch_nbytes = batch_nbytes
        self._verifying = verifying

    def append_if_small(self, part: Part) -> bool:
        """Try to add a part to the last batch by a fast path, and return whether that worked.

        The fast path is for a small, whole, contiguous tensor that needs no decrypting or decoding
        and directly follows the previous one. Some files have hundreds of thousands of these. The
        result is the same as that of `add_extent`.
        """
        extent, target = part.extent, part.target
        if not (self.batches and 0 < extent.nbytes == part.nbytes == target.nbytes < _SMALL_NBYTES):
            return False
        batch = self.batches[-1]
        nbytes = batch.nbytes + extent.nbytes + extent.padding
        if (
            (part.tile or extent.cipher or extent.decoder)
            or (batch.in_place or batch.headroom or batch.decoded_nbytes or not batch.nbytes)
            or (extent.offset != batch.offset + batch.nbytes or extent.source != batch.source)
            or max(nbytes, batch.started_nbytes + target.nbytes) > self._batch_nbytes
            or len(batch.pieces) == _MAX_PIECES_PER_BATCH
        ):
            return False
        batch.pieces.append(Piece(extent, 0, extent.nbytes, extent.padding, (part,), target.name))
        batch.targets.append(target)
        batch.nbytes = nbytes
        batch.data_nbytes += extent.nbytes
        batch.started_nbytes += extent.nbytes
        target.pending_batches, target.last_batch = 1, batch.number
        return True

    def add_extent(self, parts: list[Part]) -> None:
        """Plan the reading of one extent. `parts` are all the parts that need it."""
        first = parts[0]
        extent, name = first.extent, first.target.name
        has_running_checksum = self._verifying and extent.whole_checksum is not None
        if not first.nbytes:
            self._add_piece(Piece(extent, 0, 0, 0, parts, name))
            return
        if extent.decoder:  # a decoder needs the whole extent at once
            self._add_piece(Piece(extent, 0, extent.nbytes, extent.padding, parts, name))
            return
        # Sweep through the extent. `active` holds the parts that overlap the current piece.
        upcoming = sorted(parts, key=attrgetter("start"), reverse=True)
        active: list[Part] = []
        for start, stop in self._piece_ranges(extent, parts, has_running_checksum):
            while upcoming and upcoming[-1].start < stop:
                active.append(upcoming.pop())
            active = [part for part in active if part.start + part.nbytes > start]
            padding = extent.padding if stop == extent.nbytes else 0
            name = active[0].target.name if active else name
            piece = Piece(extent, start, stop - start, padding, tuple(active), name)
            self._add_piece(piece, follows=has_running_checksum and start > 0)
        if has_running_checksum:  # no byte is verified until the extent's last batch is
            for part in parts:
                self._add_dependency(part.target)

    def _piece_ranges(
        self, extent: Extent, parts: list[Part], whole: bool
    ) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each piece, within the extent.

        With `whole`, the pieces cover the entire extent, and not only what the parts need.
        """
        is_chunked = (
            extent.cipher or extent.coding or (self._verifying and extent.checksums is not None)
        )
        unit = extent.chunk_nbytes if is_chunked else _ALIGNMENT
        room = self._batch_nbytes - (_headroom(extent, unit) + TAG_NBYTES if extent.cipher else 0)
        step = max(unit, room - room % unit)
        ranges = [(0, extent.nbytes)] if whole else _needed_ranges(extent, parts, unit)
        for start, stop in ranges:
            padding = extent.padding if stop == extent.nbytes else 0
            # The padding must fit too. Otherwise the budget would round the buffer up to twice
            # the size.
            while stop - start > unit and stop - start + padding > step:
                nbytes = min(step, (stop - start - 1) // unit * unit)
                yield start, start + nbytes
                start += nbytes
            yield start, stop

    def _add_piece(self, piece: Piece, *, follows: bool = False) -> None:
        """Add a piece to the last batch, or to a new one.

        `follows` is True if the piece continues the running checksum of the previous piece.
        """
        extent = piece.extent
        headroom = _headroom(extent, piece.nbytes) if extent.cipher and piece.nbytes else 0
        in_place = piece.nbytes >= self._min_in_place_nbytes and _can_go_in_place(piece)
        if in_place or follows or not self._can_join_last_batch(piece, headroom):
            number = len(self.batches)
            self.batches.append(Batch(number, extent.source, piece.offset, in_place))
            if follows:
                self.batches[-1].follows = number - 1
        batch = self.batches[-1]
        batch.pieces.append(piece)
        if piece.nbytes:
            batch.data_nbytes += piece.nbytes
            batch.nbytes = piece.offset + piece.nbytes + piece.padding - batch.offset
            batch.headroom = max(batch.headroom, headroom)
            batch.decoded_nbytes += extent.decoder.nbytes if extent.decoder else 0
        for part in piece.parts:
            self._add_dependency(part.target)

    def _add_dependency(self, target: Target) -> None:
        """Record that `target` is not ready until the last batch has finished."""
        batch = self.batches[-1]
        if target.last_batch != batch.number:
            if not target.pending_batches:
                batch.started_nbytes += target.nbytes
            target.pending_batches += 1
            target.last_batch = batch.number
            batch.targets.append(target)

    def _can_join_last_batch(self, piece: Piece, headroom: int) -> bool:
        if not self.batches:
            return False
        batch, extent = self.batches[-1], piece.extent
        if (
            batch.in_place
            or len(batch.pieces) == _MAX_PIECES_PER_BATCH
            or batch.source != extent.source
        ):
            return False
        # Starting a target allocates all of it, and a stream can pause only between batches. So
        # the targets that one batch starts must not be much larger than the batch itself.
        started_nbytes = sum(
            part.target.nbytes for part in piece.parts if not part.target.pending_batches
        )
        if batch.started_nbytes + started_nbytes > self._batch_nbytes:
            return False
        if not piece.nbytes:
            return True
        gap = piece.offset - batch.offset - batch.nbytes
        added = (
            gap + piece.nbytes + piece.padding + (extent.decoder.nbytes if extent.decoder else 0)
        )
        fits = batch.lease_nbytes + added + max(0, headroom - batch.headroom) <= self._batch_nbytes
        is_compatible = batch.nbytes > 0 and bool(headroom) == bool(batch.headroom)
        return is_compatible and fits and 0 <= gap <= _MERGED_GAP_NBYTES


def _headroom(extent: Extent, nbytes: int) -> int:
    """Return how far into its buffer a piece of `nbytes` of ciphertext must be received.

    The distance is one chunk, rounded up to the alignment. A chunk's plaintext then never overlaps
    its ciphertext, which the cipher would refuse.
    """
    chunk_nbytes = min(extent.chunk_nbytes, nbytes)
    return chunk_nbytes + -chunk_nbytes % _ALIGNMENT


def _can_go_in_place(piece: Piece) -> bool:
    """Return whether the piece is exactly a range of the memory of one newly allocated tensor.

    The application's own tensors never qualify, because they must not receive unchecked bytes.
    """
    if len(piece.parts) != 1 or piece.padding or piece.extent.decoder:
        return False
    [part] = piece.parts
    is_inside = part.start <= piece.start and piece.start + piece.nbytes <= part.start + part.nbytes
    return (
        is_inside
        and part.position is not None
        and part.target.takes_raw_bytes
        and not part.target.is_user_tensor
    )


def _needed_ranges(extent: Extent, parts: list[Part], unit: int) -> list[tuple[int, int]]:
    """Return the sorted ranges of the extent that `parts` need, widened to multiples of `unit`."""
    ranges = []
    for part in parts:
        if part.tile is None:
            ranges.append((part.start, part.start + part.nbytes))
        else:
            itemsize = ITEMSIZE[part.target.stored_dtype]
            runs = part.tile.view.runs(max(unit, _STRIDED_GAP_NBYTES) // itemsize)
            ranges += [(start * itemsize, stop * itemsize) for start, stop in runs]
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        start, stop = start - start % unit, min(stop + -stop % unit, extent.nbytes)
        if merged and start <= merged[-1][1] + _MERGED_GAP_NBYTES:
            start, earlier_stop = merged.pop()
            stop = max(stop, earlier_stop)
        merged.append((start, stop))
    return merged
