"""Parsing the items of a checkpoint, each of which is a whole file embedded in a data file.

The readers of the embedded formats do the parsing. They see only the item's range, and the extents
that they return are then moved to where the item is.

A checkpoint can have hundreds of thousands of chunks, so a chunk's archive is parsed only when its
data is wanted. Values that are not tensors are part of the tree, and are parsed at once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from functools import partial
from typing import Any

from msgspec.structs import replace

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.format import limits, tree
from aiotensor.format.checksums import ExpectedHashes
from aiotensor.format.dcp.index import Chunk, Location
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Decoder, Extent, Manifest, RecordHeader, TensorEntry, Tile
from aiotensor.format.parsing import HEAD_NBYTES, FileSpans, ObjectInfo, Parser, ParseSteps, Span
from aiotensor.format.pytorch import archive

MAX_FETCHED_NBYTES = 1 << 30
"""The limit on what is fetched to parse the values that are not tensors."""
_MAX_MARGIN_NBYTES = 1 << 20

_MISSING_CRC = ExpectedHashes(
    crc32=0, advice="; if some ranks saved without CRCs, load with verify=False"
)


@contextmanager
def _naming(name: str, location: Location) -> Iterator[None]:
    """Say which item an error is about, because the embedded format's reader cannot know."""
    try:
        yield
    except (FormatError, IntegrityError) as error:
        where = f"at byte {location.offset:,} of {location.file[:200]!r}"
        raise type(error)(f"in the archive of {name[:200]!r}, {where}, {error.args[0]}") from None


def parse_embedded(
    items: Sequence[tuple[str, Location]], parse: Callable[[ObjectInfo], Parser]
) -> ParseSteps[list[Manifest]]:
    """Parse the named items side by side, so that each round of their reads is one request."""
    parsers = [_parse_from_head(location, parse) for _, location in items]
    manifests: dict[int, Manifest] = {}
    answers: dict[int, bytes | None] = dict.fromkeys(range(len(items)))
    fetched_nbytes = 0
    while True:
        wanted: dict[int, tuple[str, Span]] = {}
        for number, answer in answers.items():
            name, location = items[number]
            with _naming(name, location):
                try:
                    span = _checked_span(parsers[number].send(answer), location)
                except StopIteration as end:
                    manifests[number] = _moved_manifest(end.value, location)
                    continue
            wanted[number] = location.file, Span(location.offset + span.offset, span.nbytes)
        if not wanted:
            return [manifests[number] for number in range(len(items))]
        fetched_nbytes += sum(span.nbytes for _, span in wanted.values())
        limits.check("the size of the non-tensor values", fetched_nbytes, MAX_FETCHED_NBYTES)
        answers = dict(zip(wanted, (yield FileSpans(list(wanted.values()))), strict=True))


def _parse_from_head(location: Location, parse: Callable[[ObjectInfo], Parser]) -> Parser:
    """Fetch an item's head and run its parser, passing on only the requests beyond the head."""
    head = yield Span(0, min(location.nbytes, HEAD_NBYTES))
    parser, answer = parse(ObjectInfo(location.file, location.nbytes, head)), None
    while True:
        try:
            span = _checked_span(parser.send(answer), location)
        except StopIteration as end:
            manifest: Manifest = end.value
            return manifest
        stop = span.offset + span.nbytes
        answer = head[span.offset : stop] if stop <= len(head) else (yield span)


def _checked_span(request: object, location: Location) -> Span:
    assert isinstance(request, Span)
    if not 0 <= request.offset <= location.nbytes - request.nbytes:
        raise FormatError("a field runs past its end")
    return request


def _moved_manifest(manifest: Manifest, location: Location) -> Manifest:
    extents: dict[Extent, Extent] = {}  # views of one storage must keep sharing an extent
    entries: dict[TensorEntry, TensorEntry] = {}  # and tied tensors an entry

    def move_extent(extent: Extent) -> Extent:
        return extents.setdefault(extent, _moved(extent, location.offset))

    def move_entry(_: str, entry: TensorEntry) -> TensorEntry:
        tiles = tuple(replace(tile, extent=move_extent(tile.extent)) for tile in entry.tiles)
        moved = replace(entry, extent=move_extent(entry.extent), tiles=tiles)
        return entries.setdefault(entry, moved)

    moved_tree = tree.replace_leaves(manifest.tree, TensorEntry, move_entry)
    return replace_fields(manifest, tree=moved_tree)


def _moved(extent: Extent, distance: int) -> Extent:
    if header := extent.header:
        extent_from = header.extent_from
        header = replace(
            header,
            offset=header.offset + distance,
            extent_from=lambda data: _moved(extent_from(data), distance),
        )
    return replace(extent, offset=extent.offset + distance, header=header)


def chunk_extent(name: str, dtype: str, chunk: Chunk, has_crcs: bool) -> Extent:
    """Return the provisional extent of a chunk, which stands for its elements in row-major order.

    Its header and trailer are the two ends of the archive, which hold the pickle and the zip
    directory. One chunk's trailer adjoins the next chunk's header, so they are fetched together.
    """
    location = chunk.location
    nbytes = math.prod(chunk.shape) * ITEMSIZE[dtype]
    # Neither end can be longer than all that the archive adds to the elements.
    margin = min(location.nbytes - nbytes, _MAX_MARGIN_NBYTES)
    end = location.offset + location.nbytes
    header = RecordHeader(
        location.offset,
        margin,
        partial(_resolve_chunk, name, dtype, chunk, margin, has_crcs),
        has_crcs,
        trailer=range(max(end - margin, location.offset + margin), end),
    )
    return Extent(location.file, location.offset, nbytes, header=header)


def _resolve_chunk(
    name: str, dtype: str, chunk: Chunk, margin: int, has_crcs: bool, ends: bytes
) -> Extent:
    """Return the real extent of a chunk, given its archive's first `margin` bytes and its end."""
    location = chunk.location
    read = partial(_read_from_ends, ends[:margin], ends[margin:], location.nbytes)
    with _naming(name, location):
        head = read(0, min(location.nbytes, HEAD_NBYTES))
        parser, answer = archive.parse(ObjectInfo(location.file, location.nbytes, head)), None
        try:
            while True:
                span = _checked_span(parser.send(answer), location)
                answer = read(span.offset, span.nbytes)
        except StopIteration as end:
            entry = end.value.tree
        if not isinstance(entry, TensorEntry) or entry.is_meta:
            raise FormatError("there is something other than a plain tensor with data")
        if (entry.dtype, entry.shape) != (dtype, chunk.shape):
            raise FormatError(
                f"the tensor is {entry.dtype} {list(entry.shape)}, "
                f"but the index says {dtype} {list(chunk.shape)}"
            )
        extent = entry.extent
        if header := extent.header:
            extent = header.extent_from(read(header.offset, header.nbytes))
    if has_crcs and not extent.whole_checksum:
        extent = replace(extent, whole_checksum=_MISSING_CRC)
    if entry.tiles:  # it was saved transposed, for example, or in the channels-last format
        decode = partial(_to_row_major, dtype, entry.tiles[0], extent.decoder)
        extent = replace(extent, decoder=Decoder(decode, entry.nbytes))
    return _moved(extent, location.offset)


def _read_from_ends(first: bytes, last: bytes, size: int, offset: int, nbytes: int) -> bytes:
    """Return a range of an archive of which only the two ends are known, with zeros in between.

    The zeros stand in for tensor data, which the zip reader asks for only as a read-ahead.
    """
    start = first[offset : offset + nbytes]
    last_offset = size - len(last)
    end = last[max(0, offset - last_offset) : max(0, offset + nbytes - last_offset)]
    return start + bytes(nbytes - len(start) - len(end)) + end


def _to_row_major(dtype: str, tile: Tile, inner: Decoder | None, data: memoryview) -> Any:
    """Return the elements of a strided view as a contiguous buffer."""
    import numpy  # a slow import, which listing a checkpoint's tensors should not wait for

    width, view = ITEMSIZE[dtype], tile.view
    # Axes of length 1 are left out, because NumPy allows fewer dimensions than torch.
    axes = [axis for axis, length in enumerate(view.shape) if length > 1]
    strided = numpy.ndarray(
        [view.shape[axis] for axis in axes],
        f"u{width}" if width <= 8 else "complex128",
        memoryview(inner.decode(data) if inner else data).cast("B"),
        view.offset * width,
        [view.strides[axis] * width for axis in axes],
    )
    elements = strided.flatten().view("uint8")
    if tile.is_conj or tile.is_neg:
        if not dtype.startswith(("complex", "float16", "bfloat16", "float32", "float64")):
            raise FormatError(f"a chunk of dtype {dtype} is marked as negated")
        # The sign is the top bit of a number's last byte, and the imaginary part comes second.
        number_nbytes = width // 2 if dtype.startswith("complex") else width
        if tile.is_neg:
            elements[number_nbytes - 1 :: number_nbytes] ^= 0x80
        if tile.is_conj:
            elements[width - 1 :: width] ^= 0x80
    return elements
