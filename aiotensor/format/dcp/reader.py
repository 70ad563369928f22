"""Reading a checkpoint folder from its index: opening the data files and assembling the tree."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.core.warnings import list_names
from aiotensor.format import limits, safetensors, tree
from aiotensor.format.checksums import ExpectedHashes
from aiotensor.format.dcp import index, items
from aiotensor.format.dcp.index import Chunk, Location, Path, TensorRecord, ValueRecord
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import (
    Extent,
    Manifest,
    Skipped,
    TensorEntry,
    Tile,
    Tree,
    tensor_nbytes,
)
from aiotensor.format.native.sharded import fills
from aiotensor.format.parsing import DataFiles, FileSpans, ObjectInfo, Parser, ParseSteps, Span
from aiotensor.format.pytorch import archive
from aiotensor.format.view import View

INDEX_NAME = ".metadata"
FIRST_RANK_INDEX_NAME = "__0.metadata"
"""With `use_collectives=False`, each rank writes an index of its own, and there is no other."""

_RANKS_PER_PROBE = 8
_MAX_LIST_GAPS = 100_000

looks_like = index.looks_like


@dataclass
class _Contents:
    """What the index, or the indexes of all ranks, say that the folder holds."""

    records: dict[str, TensorRecord | ValueRecord] = field(default_factory=dict)
    locations: list[Location] = field(default_factory=list)
    steps: int = 0
    repeated: dict[str, None] = field(default_factory=dict)
    """The names that more than one rank has saved the same part of."""

    _corners: set[tuple[str, str]] = field(default_factory=set)

    def add(self, data: bytes) -> None:
        """Add one rank's index. Where ranks saved the same thing, the lowest rank's is kept."""
        decoded = index.decode(data, index.MAX_STEPS - self.steps)
        self.steps += decoded.steps
        self.locations += decoded.locations
        for name, record in decoded.records.items():
            first = self.records.setdefault(name, record)
            if isinstance(first, TensorRecord) and isinstance(record, TensorRecord):
                self._add_chunks(name, first, record)
            elif first is not record:
                self.repeated[name] = None

    def _add_chunks(self, name: str, first: TensorRecord, record: TensorRecord) -> None:
        corners = {(name, str(chunk.corner)) for chunk in record.chunks}
        is_alike = (first.dtype, first.shape) == (record.dtype, record.shape)
        if not is_alike or not self._corners.isdisjoint(corners):
            self.repeated[name] = None
            return
        self._corners |= corners
        if first is not record:
            first.chunks += record.chunks


def parse(stored: ObjectInfo) -> Parser:
    limits.check("the size of the index", stored.size, limits.PICKLE_NBYTES)
    contents = _Contents()
    contents.add((yield Span(0, stored.size)))
    if stored.file_name == FIRST_RANK_INDEX_NAME:
        yield from _add_other_ranks(contents)
    tensors = {n: r for n, r in contents.records.items() if isinstance(r, TensorRecord)}
    values = {n: r for n, r in contents.records.items() if isinstance(r, ValueRecord)}
    for name, record in tensors.items():
        _check_chunks(name, record)

    sizes = yield DataFiles([location.file for location in contents.locations])
    blobs = _safetensors_blobs(tensors, sizes)
    unlisted_nbytes = _check_layout(contents.locations, blobs, sizes)
    blob_items = [(location.file, location) for location in blobs.values()]
    blob_manifests = yield from items.parse_embedded(blob_items, _parse_blob)
    value_items = [(name, record.location) for name, record in values.items()]
    parse_value = partial(_parse_value, archive.PickleTotals())
    value_manifests = yield from items.parse_embedded(value_items, parse_value)
    has_crcs = not blobs and (yield from _has_crcs(tensors))

    blob_trees = {file: found.tree for file, found in zip(blobs, blob_manifests, strict=True)}
    leaves = {name: _entry(name, record, blob_trees, has_crcs) for name, record in tensors.items()}
    leaves |= {name: found.tree for name, found in zip(values, value_manifests, strict=True)}
    structure = _nested((record.path, leaves[name]) for name, record in contents.records.items())
    tree.check_names(structure)

    skipped = [
        replace(what, names=[f"{name}.{inner}" if inner else name for inner in what.names])
        for name, found in zip(values, value_manifests, strict=True)
        for what in found.skipped
    ]
    if contents.repeated:
        what = f"the other ranks' copies of {list_names(list(contents.repeated))}"
        advice = "the lowest rank's are used; open __<rank>.metadata for those of another rank"
        skipped.append(Skipped(what, advice))
    if unlisted_nbytes:
        what = f"{unlisted_nbytes:,} bytes of the data files that the index does not list"
        skipped.append(Skipped(what, "check that the index and the data are from one save"))
    is_verifiable = has_crcs and not any(found.unverifiable for found in value_manifests)
    return Manifest(
        "dcp",
        structure,
        unverifiable=None if is_verifiable else "it was saved without CRCs",
        omitted=[what for found in value_manifests for what in found.omitted],
        skipped=skipped,
    )


def _add_other_ranks(contents: _Contents) -> ParseSteps[None]:
    """Add the indexes of ranks 1 and up. Nothing records their number, so they are probed for."""
    total_nbytes = 0
    for first in itertools.count(1, _RANKS_PER_PROBE):
        limits.check("the number of ranks", first, limits.SHARDS)
        names = [f"__{rank}.metadata" for rank in range(first, first + _RANKS_PER_PROBE)]
        sizes = yield DataFiles(names, are_optional=True)
        present = list(itertools.takewhile(sizes.__contains__, names))
        total_nbytes += sum(sizes.values())
        limits.check("the size of the ranks' indexes", total_nbytes, limits.PICKLE_NBYTES)
        for data in (yield FileSpans([(name, Span(0, sizes[name])) for name in present])):
            contents.add(data)
        if len(present) < len(names):
            rank = first + len(present)
            data_files = yield DataFiles([f"__{rank}_0.distcp"], are_optional=True)
            if data_files or len(sizes) > len(present):
                raise FormatError(f"the save did not finish: __{rank}.metadata is missing")
            return


def _check_chunks(name: str, record: TensorRecord) -> None:
    boxes = [(chunk.corner, chunk.shape) for chunk in record.chunks]
    if boxes == [((0,) * len(record.shape), record.shape)] or (0 in record.shape and not boxes):
        return
    if not boxes or not fills(record.shape, boxes):
        raise FormatError(f"the chunks of {name[:200]!r} overlap or leave a gap")


def _safetensors_blobs(
    tensors: Mapping[str, TensorRecord], sizes: Mapping[str, int]
) -> dict[str, Location]:
    """Return the safetensors file that each data file ends with, if it was written that way.

    With `SerializationFormat.SAFETENSORS`, every chunk of a data file has the offset of that file,
    and the size of its bare elements. An archive is always larger than its elements.
    """
    blobs: dict[str, Location] = {}
    for name, record in tensors.items():
        for chunk in record.chunks:
            file, offset = chunk.location.file, chunk.location.offset
            nbytes = math.prod(chunk.shape) * ITEMSIZE[record.dtype]
            if chunk.location.nbytes < nbytes:
                raise FormatError(f"a chunk of {name[:200]!r} has fewer bytes than its shape needs")
            if chunk.location.nbytes == nbytes:
                blobs[file] = Location(file, offset, max(nbytes, sizes[file] - offset))
    return blobs


def _check_layout(
    locations: list[Location], blobs: Mapping[str, Location], sizes: Mapping[str, int]
) -> int:
    """Check that the items lie apart and within their files. Return the size of what is left."""
    archives = [
        location
        for location in locations
        if location.file not in blobs or location.offset != blobs[location.file].offset
    ]
    ends = dict.fromkeys(sizes, 0)
    unlisted_nbytes = sum(sizes.values())
    for location in sorted([*archives, *blobs.values()]):
        if location.offset < ends[location.file]:
            raise FormatError(f"two items of {location.file!r} overlap")
        ends[location.file] = location.offset + location.nbytes
        if ends[location.file] > sizes[location.file]:
            raise FormatError(f"the file {location.file!r} is cut short, or is from another save")
        unlisted_nbytes -= location.nbytes
    return unlisted_nbytes


def _parse_blob(stored: ObjectInfo) -> Parser:
    if not safetensors.looks_like(stored.head):
        raise FormatError("there is no safetensors header")
    return safetensors.parse(stored)


def _parse_value(totals: archive.PickleTotals, stored: ObjectInfo) -> Parser:
    if not archive.looks_like(stored.head):
        raise FormatError("there is something that torch.save did not write")
    return archive.parse(stored, totals)


def _has_crcs(tensors: Mapping[str, TensorRecord]) -> ParseSteps[bool]:
    """Look at one chunk to learn whether torch computed CRCs, which is a setting of a process."""
    for name, record in tensors.items():
        for chunk in record.chunks:
            header = items.chunk_extent(name, record.dtype, chunk, False).header
            assert header and header.trailer is not None
            spans = (
                Span(header.offset, header.nbytes),
                Span(header.trailer.start, len(header.trailer)),
            )
            ends = yield FileSpans([(chunk.location.file, span) for span in spans])
            try:
                return header.extent_from(b"".join(ends)).is_checked
            except (FormatError, IntegrityError):  # it is raised again if this chunk is wanted
                return True
    return True


def _entry(
    name: str, record: TensorRecord, blobs: Mapping[str, dict[str, TensorEntry]], has_crcs: bool
) -> TensorEntry:
    def extent_of(chunk: Chunk) -> Extent:
        if chunk.location.file not in blobs:
            return items.chunk_extent(name, record.dtype, chunk, has_crcs)
        # A name is in a safetensors file once, so a second chunk in the same file was lost.
        found = blobs[chunk.location.file].pop(name, None)
        if found is None or (found.dtype, found.shape) != (record.dtype, chunk.shape):
            raise FormatError(f"{chunk.location.file!r} lacks a chunk of {name[:200]!r}")
        return found.extent

    nbytes = tensor_nbytes(record.dtype, record.shape)
    tiles = tuple(
        Tile(extent_of(chunk), View.row_major(chunk.shape), chunk.corner) for chunk in record.chunks
    )
    if not tiles:
        checksum = ExpectedHashes() if has_crcs else None  # there are no bytes to be wrong
        return TensorEntry(record.dtype, record.shape, 0, Extent("", 0, 0, whole_checksum=checksum))
    kept_tiles = tiles if len(tiles) > 1 else ()
    return TensorEntry(record.dtype, record.shape, nbytes, tiles[0].extent, tiles=kept_tiles)


def _nested(leaves: Iterable[tuple[Path, Tree]]) -> Tree:
    """Build the tree from each leaf's path. An integer in a path is a position in a list."""
    root: dict[str | int, Tree] = {}
    branches = {id(root)}  # a leaf can be a dict too, but no path may lead through it
    for path, leaf in leaves:
        branch = root
        for key in path[:-1]:
            if key not in branch:
                branch[key] = {}
                branches.add(id(branch[key]))
            branch = branch[key]
            if id(branch) not in branches:
                break
        if id(branch) not in branches or path[-1] in branch:
            raise FormatError("the index puts two values in one place of the tree")
        branch[path[-1]] = leaf
    gap_count = 0

    def with_lists(node: Tree) -> Tree:
        nonlocal gap_count
        if id(node) not in branches:
            return node
        children = {key: with_lists(child) for key, child in node.items()}
        if not children or not all(isinstance(key, int) for key in children):
            return children
        # torch saves nothing for an empty dict. Like torch, fill its place in a list with None.
        gap_count += max(children) + 1 - len(children)
        limits.check("the number of gaps in lists", gap_count, _MAX_LIST_GAPS)
        return [children.get(position) for position in range(max(children) + 1)]

    return with_lists(root)
