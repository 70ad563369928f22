"""Reading a native file whose tensors are made of tensors of other native files."""

import itertools
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format import limits
from aiotensor.format.manifest import Manifest, TensorEntry, Tile
from aiotensor.format.native.layout import Index, TileRecord
from aiotensor.format.parsing import ParseSteps, Shards
from aiotensor.format.view import Corner, View


def assemble(index: Index, entries: list[TensorEntry]) -> ParseSteps[bool]:
    """Point the entries at their shards. Gives whether all of those are tamper-proof."""
    keys = {shard.name: shard.key for shard in index.shards if shard.key}
    by_name = yield Shards([shard.name for shard in index.shards], keys)
    manifests: list[Manifest] = [by_name[shard.name] for shard in index.shards]
    for shard, manifest in zip(index.shards, manifests, strict=True):
        if manifest.digest != shard.digest:
            raise IntegrityError(f"the shard {shard.name!r} is not the one that was saved")
    for number, record in enumerate(index.tensors):
        if record.extra and record.extra.tiles:
            entries[number] = _assembled(entries[number], record.extra.tiles, manifests)
    return all(manifest.is_tamper_proof for manifest in manifests)


def _assembled(
    entry: TensorEntry, records: Sequence[TileRecord], manifests: Sequence[Manifest]
) -> TensorEntry:
    tiles = []
    for record in records:
        held = manifests[record.shard].tree if 0 <= record.shard < len(manifests) else None
        part = held.get(record.name) if isinstance(held, dict) else None
        if not isinstance(part, TensorEntry) or part.dtype != entry.dtype or not part.stored_nbytes:
            raise FormatError(f"the index wants {record.name[:200]!r} of a shard that lacks it")
        tiles.append(Tile(part.extent, View.row_major(part.shape), record.corner))
    if not fills(entry.shape, [(tile.corner, tile.view.shape) for tile in tiles]):
        raise FormatError(f"the tiles of {records[0].name[:200]!r} overlap or leave a gap")
    several = tuple(tiles) if len(tiles) > 1 else ()
    return replace(entry, extent=tiles[0].extent, is_meta=False, tiles=several)


def fills(shape: tuple[int, ...], tiles: Sequence[tuple[Corner, tuple[int, ...]]]) -> bool:
    """Whether boxes, each a corner and a shape, cover every element of `shape` exactly once.

    They do if their corners, with alternating signs, cancel against those of the whole.
    """
    if any(len(corner) != len(shape) or len(own) != len(shape) for corner, own in tiles):
        return False
    axes = [
        axis
        for axis, length in enumerate(shape)
        if any((corner[axis], own[axis]) != (0, length) for corner, own in tiles)
    ]
    limits.check("the dimensions that a tensor is split along", len(axes), limits.SPLIT_AXES)
    signs: Counter[tuple[int, ...]] = Counter()
    for weight, (corner, own) in [(-1, ((0,) * len(shape), shape)), *((1, tile) for tile in tiles)]:
        for far in itertools.product((0, 1), repeat=len(axes)):
            point = tuple(corner[a] + own[a] * side for a, side in zip(axes, far, strict=True))
            signs[point] += weight * (-1) ** sum(far)
    return not any(signs.values())
