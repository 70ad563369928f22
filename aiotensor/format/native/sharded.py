"""Reading a native file whose tensors' data is in other native files, its shards.

Each such tensor consists of tiles, and each tile is a whole tensor of one shard.
"""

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
    """Ask for the shards, check their digests, and update `entries` in place to refer to them.

    Returns True if every shard is tamper-proof.
    """
    keys = {shard.name: shard.key for shard in index.shards if shard.key}
    by_name = yield Shards([shard.name for shard in index.shards], keys)
    manifests: list[Manifest] = [by_name[shard.name] for shard in index.shards]
    for shard, manifest in zip(index.shards, manifests, strict=True):
        if manifest.digest != shard.digest:
            raise IntegrityError(f"the shard {shard.name!r} is not the one that was saved")
    for number, record in enumerate(index.tensors):
        if record.extra and record.extra.tiles:
            entries[number] = _assemble_entry(entries[number], record.extra.tiles, manifests)
    return all(manifest.is_tamper_proof for manifest in manifests)


def _assemble_entry(
    entry: TensorEntry, records: Sequence[TileRecord], manifests: Sequence[Manifest]
) -> TensorEntry:
    """Return a copy of `entry` that refers to the data of its tiles in the shards."""
    tiles = []
    for record in records:
        shard_tree = manifests[record.shard].tree if 0 <= record.shard < len(manifests) else None
        source = shard_tree.get(record.name) if isinstance(shard_tree, dict) else None
        if (
            not isinstance(source, TensorEntry)
            or source.dtype != entry.dtype
            or not source.stored_nbytes
        ):
            raise FormatError(f"the index wants {record.name[:200]!r} of a shard that lacks it")
        tiles.append(Tile(source.extent, View.row_major(source.shape), record.corner))
    if not fills(entry.shape, [(tile.corner, tile.view.shape) for tile in tiles]):
        raise FormatError(f"the tiles of {records[0].name[:200]!r} overlap or leave a gap")
    kept_tiles = tuple(tiles) if len(tiles) > 1 else ()
    return replace(entry, extent=tiles[0].extent, is_meta=False, tiles=kept_tiles)


def fills(shape: tuple[int, ...], tiles: Sequence[tuple[Corner, tuple[int, ...]]]) -> bool:
    """Return True if the tiles cover every element of `shape` exactly once.

    Each tile is a corner and a shape. To avoid comparing every pair of tiles, each vertex of a tile
    counts +1 or -1, alternating along every axis. The tiles cover the tensor exactly if these
    counts cancel everywhere, except for leaving the vertices of the whole tensor.
    """
    if any(len(corner) != len(shape) or len(lengths) != len(shape) for corner, lengths in tiles):
        return False
    split_axes = [
        axis
        for axis, length in enumerate(shape)
        if any((corner[axis], lengths[axis]) != (0, length) for corner, lengths in tiles)
    ]
    limits.check("the dimensions that a tensor is split along", len(split_axes), limits.SPLIT_AXES)
    signs: Counter[tuple[int, ...]] = Counter()
    boxes = [(-1, (0,) * len(shape), shape)] + [(1, corner, lengths) for corner, lengths in tiles]
    for weight, corner, lengths in boxes:
        for sides in itertools.product((0, 1), repeat=len(split_axes)):  # 0 is near and 1 is far
            vertex = tuple(
                corner[a] + lengths[a] * side for a, side in zip(split_axes, sides, strict=True)
            )
            signs[vertex] += weight * (-1) ** sum(sides)
    return not any(signs.values())
