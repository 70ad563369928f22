"""Reading a native file whose tensors' data is in other native files, its shards.

Each such tensor consists of tiles, and each tile is a whole tensor of one shard. The index gives a
tile's corner but not its shape. The shapes follow from the corners if those form a grid, as they do
for a single tile and for the usual kinds of tensor parallelism. No shard is then opened until its
data is wanted, and the shapes are checked at that time.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format import limits
from aiotensor.format.manifest import (
    Extent,
    Manifest,
    ShardResolver,
    TensorEntry,
    Tile,
    tensor_nbytes,
)
from aiotensor.format.native.layout import Index, TileRecord
from aiotensor.format.parsing import ParseSteps, Shards
from aiotensor.format.view import Corner, View

Shape: TypeAlias = tuple[int, ...]


class _ExpectedShard:
    """What the index says about one shard: its digest, and the tensors that it holds."""

    def __init__(self, name: str, digest: str) -> None:
        self.name = name
        self.digest = digest
        self._tensors: dict[str, tuple[str, Shape, Extent]] = {}

    def add_tensor(self, name: str, entry: TensorEntry, shape: Shape) -> Extent:
        """Record that the shard's tensor `name` is a tile of `entry`, and return its extent."""
        # The index's own checksums stand in for the shard's, to show that the data is checked.
        extent = Extent(self.name, 0, tensor_nbytes(entry.dtype, shape), entry.extent.checksums)
        dtype, first_shape, extent = self._tensors.setdefault(name, (entry.dtype, shape, extent))
        if (dtype, first_shape) != (entry.dtype, shape):
            raise FormatError(f"the index describes the tile {name[:200]!r} in two ways")
        return extent

    def find(self, manifest: Manifest, name: str, dtype: str) -> TensorEntry:
        """Return a tensor of the opened shard."""
        self._check_digest(manifest)
        found = manifest.tree.get(name) if isinstance(manifest.tree, dict) else None
        if not isinstance(found, TensorEntry) or found.dtype != dtype or not found.stored_nbytes:
            raise FormatError(f"the index wants {name[:200]!r} of a shard that lacks it")
        return found

    def resolve(self, manifest: Manifest) -> dict[Extent, Extent]:
        """The `ShardResolver` of this shard."""
        self._check_digest(manifest)
        resolved = {}
        for name, (dtype, shape, provisional) in self._tensors.items():
            found = self.find(manifest, name, dtype)
            if found.shape != shape:
                raise _bad_tiles(name)
            resolved[provisional] = found.extent
        return resolved

    def _check_digest(self, manifest: Manifest) -> None:
        if manifest.digest != self.digest:
            raise IntegrityError(f"the shard {self.name!r} is not the one that was saved")


def assemble(index: Index, entries: list[TensorEntry]) -> ParseSteps[dict[str, ShardResolver]]:
    """Update `entries` in place to refer to the shards, and return the `Manifest.shards`."""
    by_name: dict[str, _ExpectedShard] = {}
    for listed in index.shards:
        shard = by_name.setdefault(listed.name, _ExpectedShard(listed.name, listed.digest))
        if shard.digest != listed.digest:
            raise IntegrityError(f"the index gives the shard {listed.name!r} two digests")
    shards = [by_name[listed.name] for listed in index.shards]
    tiled = {n: r.extra.tiles for n, r in enumerate(index.tensors) if r.extra and r.extra.tiles}
    for record in itertools.chain.from_iterable(tiled.values()):
        if not 0 <= record.shard < len(shards):
            raise FormatError(f"the index wants {record.name[:200]!r} of a shard that lacks it")

    grids = {n: _grid_shapes(entries[n].shape, records) for n, records in tiled.items()}
    needed = [shards[r.shard].name for n, records in tiled.items() if not grids[n] for r in records]
    keys = {listed.name: listed.key for listed in index.shards if listed.key}
    manifests = yield Shards(list(by_name), keys, needed)

    for number, records in tiled.items():
        entry, shapes = entries[number], grids[number]
        owners = [shards[record.shard] for record in records]
        if not shapes:
            shapes = [
                owner.find(manifests[owner.name], record.name, entry.dtype).shape
                for owner, record in zip(owners, records, strict=True)
            ]
            if not fills(entry.shape, list(zip((r.corner for r in records), shapes, strict=True))):
                raise _bad_tiles(records[0].name)
        tiles = tuple(
            Tile(owner.add_tensor(record.name, entry, shape), View.row_major(shape), record.corner)
            for owner, record, shape in zip(owners, records, shapes, strict=True)
        )
        kept_tiles = tiles if len(tiles) > 1 else ()
        entries[number] = replace(entry, extent=tiles[0].extent, is_meta=False, tiles=kept_tiles)
    return {name: shard.resolve for name, shard in by_name.items()}


def _bad_tiles(name: str) -> FormatError:
    return FormatError(f"the tiles of {name[:200]!r} overlap or leave a gap")


def _grid_shapes(shape: Shape, records: Sequence[TileRecord]) -> list[Shape] | None:
    """Return the shape of each tile if the corners form a grid over `shape`, otherwise None.

    No tile may contain another's corner, so the cells of the grid are the only possible tiles.
    """
    corners = {record.corner for record in records}
    if len(corners) < len(records) or any(len(corner) != len(shape) for corner in corners):
        return None
    lengths: list[dict[int, int]] = []  # for each axis, the length of the cell at each start
    for axis, length in enumerate(shape):
        starts = sorted({corner[axis] for corner in corners})
        if starts[0] != 0 or starts[-1] >= length:
            return None
        lengths.append({a: b - a for a, b in itertools.pairwise([*starts, length])})
    if math.prod(map(len, lengths)) != len(corners):
        return None
    split_axes = sum(len(cells) > 1 for cells in lengths)
    limits.check("the dimensions that a tensor is split along", split_axes, limits.SPLIT_AXES)
    return [tuple(lengths[axis][start] for axis, start in enumerate(r.corner)) for r in records]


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
