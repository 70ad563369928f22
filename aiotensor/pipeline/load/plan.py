"""Read planning: from the parts wanted to a few large reads."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec.structs import replace

from aiotensor.format import limits
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import TAG_NBYTES, Extent
from aiotensor.pipeline.load.request import Batch, Part, Piece, Target

_MERGED_GAP_NBYTES = 32 << 10  # cheaper to fetch and drop than another request
_STRIDED_GAP_NBYTES = 256 << 10  # within one tensor, whose holes may come by the thousand
_IN_PLACE_NBYTES = 2 << 20  # below this, a copy is cheaper than a read of its own
_PIECES_PER_BATCH = 1024  # keeps a worker's job, and so a cancellation, to milliseconds
_STEP_NBYTES = 2 << 20
_ALIGNMENT = 64
_SMALL_NBYTES = 256 << 10
_PLACE = attrgetter("extent.source", "extent.offset", "start", "nbytes")


def in_steps(batch: Batch) -> list[Batch]:
    """A large batch of plain pieces, cut to sizes that a core's cache holds. Otherwise none."""
    if batch.nbytes <= _STEP_NBYTES or any(
        not piece.nbytes or piece.extent.whole_checksum for piece in batch.pieces
    ):
        return []
    return [
        replace(batch, offset=cut.offset, nbytes=cut.nbytes + cut.padding, pieces=[cut])
        for piece in batch.pieces
        for cut in _cut_to_steps(piece)
    ]


def _cut_to_steps(piece: Piece) -> Iterator[Piece]:
    unit = piece.extent.chunk_nbytes or _ALIGNMENT
    step = max(unit, _STEP_NBYTES - _STEP_NBYTES % unit)
    end = piece.start + piece.nbytes
    for start in range(piece.start, end, step):
        stop = min(start + step, end)
        parts = [one for one in piece.parts if one.start < stop and start < one.start + one.nbytes]
        padding = piece.padding if stop == end else 0
        yield Piece(piece.extent, start, stop - start, padding, parts, piece.name)


def in_file_order(parts: Sequence[Part]) -> list[Part]:
    """By where their targets start, so that few targets are unfinished at a time."""
    firsts = {part.target: part for part in reversed(parts)}
    if len(firsts) == len(parts):
        return sorted(parts, key=_PLACE)
    return sorted(parts, key=lambda part: _PLACE(firsts[part.target]))


def plan(parts: Sequence[Part], batch_nbytes: int, verifying: bool) -> list[Batch]:
    """Batches that lease at most `batch_nbytes`, unless one chunk needs more.

    Each extent is read once, where the first part that needs it comes.
    """
    limits.check("the size of what is read", sum(part.nbytes for part in parts), limits.READ_NBYTES)
    firsts: dict[Extent | Target, Part] = {}
    others: dict[Extent | Target, list[Part]] = {}
    for part in parts:
        part.target.pending, part.target.last_batch = 0, -1
        key = part.extent if part.nbytes else part.target
        if firsts.setdefault(key, part) is not part:
            others.setdefault(key, []).append(part)
    planner = _Planner(batch_nbytes, verifying)
    for key, part in firsts.items():
        if key in others or not planner.append_if_small(part):
            planner.add_extent([part, *others.get(key, ())])
    return planner.batches


class _Planner:
    def __init__(self, batch_nbytes: int, verifying: bool) -> None:
        self.batches: list[Batch] = []
        self._batch_nbytes = batch_nbytes
        self._verifying = verifying

    def append_if_small(self, part: Part) -> bool:
        """A shortcut for a whole, plain tensor that directly follows another: some files have
        hundreds of thousands. It does what `add_extent` would."""
        extent, target = part.extent, part.target
        if not (self.batches and 0 < extent.nbytes == part.nbytes == target.nbytes < _SMALL_NBYTES):
            return False
        batch = self.batches[-1]
        nbytes = batch.nbytes + extent.nbytes + extent.padding
        if (
            (part.tile or extent.cipher or extent.decoder)
            or (batch.in_place or batch.headroom or batch.decoded_nbytes or not batch.nbytes)
            or (extent.offset != batch.offset + batch.nbytes or extent.source != batch.source)
            or max(nbytes, batch.opened_nbytes + target.nbytes) > self._batch_nbytes
            or len(batch.pieces) == _PIECES_PER_BATCH
        ):
            return False
        batch.pieces.append(Piece(extent, 0, extent.nbytes, extent.padding, (part,), target.name))
        batch.targets.append(target)
        batch.nbytes = nbytes
        batch.data_nbytes += extent.nbytes
        batch.opened_nbytes += extent.nbytes
        target.pending, target.last_batch = 1, batch.number
        return True

    def add_extent(self, users: list[Part]) -> None:
        first = users[0]
        extent, name = first.extent, first.target.name
        is_running = self._verifying and extent.whole_checksum is not None
        if not first.nbytes:
            return self._add(Piece(extent, 0, 0, 0, users, name))
        if extent.decoder:
            return self._add(Piece(extent, 0, extent.nbytes, extent.padding, users, name))
        waiting, active = sorted(users, key=attrgetter("start"), reverse=True), list[Part]()
        for start, stop in self._cuts(extent, users, is_running):
            while waiting and waiting[-1].start < stop:
                active.append(waiting.pop())
            active = [part for part in active if part.start + part.nbytes > start]
            padding = extent.padding if stop == extent.nbytes else 0
            name = active[0].target.name if active else name
            piece = Piece(extent, start, stop - start, padding, tuple(active), name)
            self._add(piece, follows=is_running and start > 0)
        if is_running:  # none of it is verified until all of it is
            for part in users:
                self._hold(part.target)

    def _cuts(self, extent: Extent, users: list[Part], whole: bool) -> Iterator[tuple[int, int]]:
        is_chunked = extent.cipher or (self._verifying and extent.checksums is not None)
        unit = extent.chunk_nbytes if is_chunked else _ALIGNMENT
        room = self._batch_nbytes - (_headroom(extent, unit) + TAG_NBYTES if extent.cipher else 0)
        step = max(unit, room - room % unit)
        for start, stop in [(0, extent.nbytes)] if whole else _needed(extent, users, unit):
            padding = extent.padding if stop == extent.nbytes else 0
            # The padding must fit as well, or the buffer would be of the next size up.
            while stop - start > unit and stop - start + padding > step:
                nbytes = min(step, (stop - start - 1) // unit * unit)
                yield start, start + nbytes
                start += nbytes
            yield start, stop

    def _add(self, piece: Piece, *, follows: bool = False) -> None:
        extent = piece.extent
        headroom = _headroom(extent, piece.nbytes) if extent.cipher and piece.nbytes else 0
        in_place = piece.nbytes >= min(_IN_PLACE_NBYTES, self._batch_nbytes // 2) and _fits(piece)
        if in_place or follows or not self._joins(piece, headroom):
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
            self._hold(part.target)

    def _hold(self, target: Target) -> None:
        batch = self.batches[-1]
        if target.last_batch != batch.number:
            if not target.pending:
                batch.opened_nbytes += target.nbytes
            target.pending += 1
            target.last_batch = batch.number
            batch.targets.append(target)

    def _joins(self, piece: Piece, headroom: int) -> bool:
        if not self.batches:
            return False
        batch, extent = self.batches[-1], piece.extent
        if (
            batch.in_place
            or len(batch.pieces) == _PIECES_PER_BATCH
            or batch.source != extent.source
        ):
            return False
        # A stream can pause only between batches, so one must not open much more than it reads.
        opened = sum(part.target.nbytes for part in piece.parts if not part.target.pending)
        if batch.opened_nbytes + opened > self._batch_nbytes:
            return False
        if not piece.nbytes:
            return True
        gap = piece.offset - batch.offset - batch.nbytes
        added = (
            gap + piece.nbytes + piece.padding + (extent.decoder.nbytes if extent.decoder else 0)
        )
        fits = batch.lease_nbytes + added + max(0, headroom - batch.headroom) <= self._batch_nbytes
        is_alike = batch.nbytes > 0 and bool(headroom) == bool(batch.headroom)
        return is_alike and fits and 0 <= gap <= _MERGED_GAP_NBYTES


def _headroom(extent: Extent, nbytes: int) -> int:
    """Enough that a chunk's plaintext never overlaps its ciphertext, which ciphers refuse."""
    return -(-min(extent.chunk_nbytes, nbytes) // _ALIGNMENT) * _ALIGNMENT


def _fits(piece: Piece) -> bool:
    """Whether the piece is nothing but a stretch of one new tensor's memory."""
    if len(piece.parts) != 1 or piece.padding or piece.extent.decoder:
        return False
    [part] = piece.parts
    is_inside = part.start <= piece.start and piece.start + piece.nbytes <= part.start + part.nbytes
    return (
        is_inside
        and not part.tile
        and part.target.takes_raw_bytes
        and not part.target.is_user_tensor
    )


def _needed(extent: Extent, users: list[Part], unit: int) -> list[tuple[int, int]]:
    """Ranges of whole units."""
    ranges = []
    for part in users:
        if part.tile is None:
            ranges.append((part.start, part.start + part.nbytes))
        else:
            width = ITEMSIZE[part.target.stored_dtype]
            runs = part.tile.view.runs(max(unit, _STRIDED_GAP_NBYTES) // width)
            ranges += [(start * width, stop * width) for start, stop in runs]
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        start, stop = start - start % unit, min(stop + -stop % unit, extent.nbytes)
        if merged and start <= merged[-1][1] + _MERGED_GAP_NBYTES:
            start, earlier_stop = merged.pop()
            stop = max(stop, earlier_stop)
        merged.append((start, stop))
    return merged
