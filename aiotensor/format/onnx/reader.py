"""Walks model -> graph -> initializers, skipping nodes and data by their lengths."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, notes
from aiotensor.format.cursor import Cursor, text_of
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Decoder, Extent, Manifest, Notes, TensorEntry, tensor_nbytes
from aiotensor.format.onnx import typed, wire
from aiotensor.format.onnx.wire import SIZED, Field, Graph, Model, Tensor, next_field
from aiotensor.format.parsing import DataFiles, ObjectInfo, Parser, ParseSteps

_LARGEST_PLAIN_NODE_NBYTES = 16 << 10  # a larger one holds a constant or a subgraph
_TYPED = (Tensor.FLOATS, Tensor.INT32S, Tensor.INT64S, Tensor.DOUBLES, Tensor.UINT64S)


@dataclass
class _Initializer:
    name: str = ""
    data_type: int = 0
    dims: list[int] = field(default_factory=list)
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    raw: range | None = None
    typed: range | None = None
    """From the first typed field to the end of the last."""
    packed: tuple[int, range] | None = None
    """The number and the values of the typed field, if there is just one."""


def looks_like(head: bytes) -> bool:
    """There is no magic, but every writer starts with the IR version and a field of a model."""
    keys = b"\x12\x1a\x22\x28\x32\x3a\x42\x72"
    return len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 0x80 and head[2] in keys


def parse(stored: ObjectInfo) -> Parser:
    cursor, found = Cursor(stored), None
    initializers: list[_Initializer] = []
    metadata: dict[str, str] = {}
    omitted, has_graph = [], False
    while found := (yield from next_field(cursor, found, stored.size)):
        if found[:2] == (Model.GRAPH, SIZED):
            has_graph = True
            omitted += yield from _graph(cursor, found.end, initializers)
        elif found[:2] == (Model.METADATA, SIZED):
            metadata.update([(yield from _pair(cursor, found.end))])
    if not has_graph:
        raise FormatError("the file is cut short, or is not ONNX: it has no graph")
    files = [one.external.get("location", "") for one in initializers if one.is_external]
    sizes = (yield DataFiles(files)) if files else {}
    entries: dict[str, TensorEntry] = {}
    for one in initializers:
        if one.data_type == wire.STRING:
            omitted.append(f"the strings {one.name!r}")
        elif one.name in entries:
            raise FormatError(f"two initializers are named {one.name!r}")
        else:
            entries[one.name] = _entry(one, stored.name, sizes)
    notes.from_metadata(metadata, entries)
    return Manifest("onnx", entries, metadata, unverifiable="it has no checksums", omitted=omitted)


def _graph(cursor: Cursor, end: int, initializers: list[_Initializer]) -> ParseSteps[list[str]]:
    """Gives what it leaves out."""
    found, omitted = None, set()
    while found := (yield from next_field(cursor, found, end)):
        if found[:2] == (Graph.INITIALIZER, SIZED):
            initializers.append((yield from _initializer(cursor, found.end)))
            limits.check("the tensor count", len(initializers), limits.TENSORS)
        elif found.number == Graph.SPARSE_INITIALIZER:
            omitted.add("sparse initializers")
        elif found[:2] == (Graph.NODE, SIZED) and found.value > _LARGEST_PLAIN_NODE_NBYTES:
            omitted.add("the weights within the graph's nodes")
    return sorted(omitted)


def _pair(cursor: Cursor, end: int) -> ParseSteps[tuple[str, str]]:
    texts, found = {}, None
    while found := (yield from next_field(cursor, found, end)):
        if found.wire == SIZED and found.number <= 2:
            texts[found.number] = text_of((yield from cursor.read(found.value)))
    return texts.get(1, ""), texts.get(2, "")


def _initializer(cursor: Cursor, end: int) -> ParseSteps[_Initializer]:
    one, found, start = _Initializer(), None, cursor.position
    while found := (yield from next_field(cursor, found, end)):
        if found.number in _TYPED:
            is_packed = one.typed is None and found.wire == SIZED
            one.packed = (found.number, range(cursor.position, found.end)) if is_packed else None
            one.typed = range(start if one.typed is None else one.typed.start, found.end)
        else:
            yield from _describe(one, cursor, found)
        start = found.end
    return one


def _describe(one: _Initializer, cursor: Cursor, found: Field) -> ParseSteps[None]:
    match found.number, found.wire:
        case Tensor.DIMS, wire.VARINT:
            one.dims.append(found.value)
        case Tensor.DIMS, wire.SIZED:
            while cursor.position < found.end and len(one.dims) <= limits.RANK:
                one.dims.append((yield from wire.read_varint(cursor)))
        case Tensor.DATA_TYPE, wire.VARINT:
            one.data_type = found.value
        case Tensor.NAME, wire.SIZED:
            one.name = text_of((yield from cursor.read(found.value)))
        case Tensor.RAW, wire.SIZED:
            one.raw = range(cursor.position, found.end)
        case Tensor.EXTERNAL, wire.SIZED:
            one.external.update([(yield from _pair(cursor, found.end))])
        case Tensor.LOCATION, wire.VARINT:
            one.is_external = found.value == 1
        case Tensor.SEGMENT, _:
            raise FormatError("an initializer is stored in segments, which aiotensor does not read")
    limits.check("a tensor's rank", len(one.dims), limits.RANK)


def _entry(one: _Initializer, source: str, sizes: Mapping[str, int]) -> TensorEntry:
    shape, known = tuple(one.dims), None
    if one.data_type in wire.PACKED_TYPES:
        label, bits = wire.PACKED_TYPES[one.data_type]
        tensor_nbytes("uint8", shape)
        dtype, known, shape = "uint8", Notes(label, shape), (-(-math.prod(shape) * bits // 8),)
    elif not (dtype := wire.DTYPES.get(one.data_type, "")):
        raise FormatError(f"tensor {one.name!r} has the unknown type {one.data_type}")
    nbytes = tensor_nbytes(dtype, shape)
    extent = (
        _external(one, nbytes, sizes) if one.is_external else _inline(one, dtype, nbytes, source)
    )
    if not extent.decoder and extent.nbytes != nbytes:
        raise FormatError(
            f"tensor {one.name!r} has {extent.nbytes:,} bytes, but its shape needs {nbytes:,}"
        )
    return TensorEntry(dtype, shape, nbytes, extent, notes=known)


def _external(one: _Initializer, nbytes: int, sizes: Mapping[str, int]) -> Extent:
    file = one.external["location"]
    offset, length = one.external.get("offset") or "0", one.external.get("length") or str(nbytes)
    if not all(text.isdecimal() and len(text) < 20 for text in (offset, length)):
        raise FormatError(f"the offset or length of tensor {one.name!r} is not a number")
    if int(offset) + int(length) > sizes[file]:
        raise FormatError(
            f"the file {file!r} is cut short: it ends before tensor {one.name!r} does"
        )
    return Extent(file, int(offset), int(length))


def _inline(one: _Initializer, dtype: str, nbytes: int, source: str) -> Extent:
    number, width = typed.field_for(dtype), ITEMSIZE[dtype]
    place = one.raw or range(0)
    if not one.raw and one.typed and nbytes:
        if one.packed and one.packed[0] == number and number in (Tensor.FLOATS, Tensor.DOUBLES):
            place = one.packed[1]
        elif nbytes <= len(one.typed) * width:  # every value takes at least a byte
            decoder = Decoder(partial(typed.decode, one.name, number, width, nbytes), nbytes)
            return Extent(source, one.typed.start, len(one.typed), decoder=decoder)
    return Extent(source, place.start, len(place))
