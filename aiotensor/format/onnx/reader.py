"""Finding the initializers of an ONNX model and where their data is.

The parser walks from the model to its graph to the initializers, and skips nodes and tensor data by
their lengths. An initializer's data is in one of three places: in its `raw_data` field, in an
external file, or in a "typed field" such as `float_data` or `int32_data`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor, decode_name, run_in_memory
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import (
    Decoder,
    Extent,
    Manifest,
    Notes,
    TensorEntry,
    move_notes_to_entries,
    tensor_nbytes,
)
from aiotensor.format.onnx import wire
from aiotensor.format.onnx.wire import SIZED, Field, Graph, Model, Tensor, next_field
from aiotensor.format.parsing import DataFiles, ObjectInfo, Parser, ParseSteps

# A graph node that is larger than this is taken to hold weights, in a constant or a subgraph.
_MAX_WEIGHTLESS_NODE_NBYTES = 16 << 10
# Varints are decoded this many bytes at a time, because each byte takes tens of bytes of memory.
_VARINT_STEP_NBYTES = 256 << 10
_TYPED_FIELDS = (Tensor.FLOATS, Tensor.INT32S, Tensor.INT64S, Tensor.DOUBLES, Tensor.UINT64S)


@dataclass
class _Initializer:
    """What the fields of one `TensorProto` say. The ranges are byte ranges of the model file."""

    name: str = ""
    data_type: int = 0
    dims: list[int] = field(default_factory=list)
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    """The location, offset and length of external data, as text."""
    raw: range | None = None
    """The payload of the `raw_data` field."""
    typed: range | None = None
    """The range from the start of the first typed field to the end of the last."""
    packed: tuple[int, range] | None = None
    """The field number and payload of the typed field, if there is exactly one and it is packed."""


def looks_like(head: bytes) -> bool:
    """Return True if `head` starts with the IR version, followed by another field of a model.

    ONNX has no magic number, but writers start a file this way in practice.
    """
    second_field_tags = b"\x12\x1a\x22\x28\x32\x3a\x42\x72"
    return len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 0x80 and head[2] in second_field_tags


def parse(stored: ObjectInfo) -> Parser:
    cursor, found = Cursor(stored), None
    initializers: list[_Initializer] = []
    metadata: dict[str, str] = {}
    omitted, has_graph = [], False
    while found := (yield from next_field(cursor, found, stored.size)):
        if found[:2] == (Model.GRAPH, SIZED):
            has_graph = True
            omitted += yield from _read_graph(cursor, found.end, initializers)
        elif found[:2] == (Model.METADATA, SIZED):
            key, value = yield from _read_pair(cursor, found.end)
            metadata[key] = value
    if not has_graph:
        raise FormatError("the file is cut short, or is not ONNX: it has no graph")
    files = [
        initializer.external.get("location", "")
        for initializer in initializers
        if initializer.is_external
    ]
    sizes = (yield DataFiles(files)) if files else {}
    entries: dict[str, TensorEntry] = {}
    for initializer in initializers:
        if initializer.data_type == wire.STRING:
            omitted.append(f"the strings {initializer.name!r}")
        elif initializer.name in entries:
            raise FormatError(f"two initializers are named {initializer.name!r}")
        else:
            entries[initializer.name] = _tensor_entry(initializer, stored.name, sizes)
    move_notes_to_entries(metadata, entries)
    return Manifest("onnx", entries, metadata, unverifiable="it has no checksums", omitted=omitted)


def _read_graph(
    cursor: Cursor, end: int, initializers: list[_Initializer]
) -> ParseSteps[list[str]]:
    """Append the graph's initializers to `initializers`, and describe the weights left out."""
    found, omitted = None, set()
    while found := (yield from next_field(cursor, found, end)):
        if found[:2] == (Graph.INITIALIZER, SIZED):
            initializers.append((yield from _read_initializer(cursor, found.end)))
            limits.check("the tensor count", len(initializers), limits.TENSORS)
        elif found.number == Graph.SPARSE_INITIALIZER:
            omitted.add("sparse initializers")
        elif found[:2] == (Graph.NODE, SIZED) and found.value > _MAX_WEIGHTLESS_NODE_NBYTES:
            omitted.add("the weights within the graph's nodes")
    return sorted(omitted)


def _read_pair(cursor: Cursor, end: int) -> ParseSteps[tuple[str, str]]:
    """Read a `StringStringEntryProto`, and return its key and value."""
    texts, found = {}, None
    while found := (yield from next_field(cursor, found, end)):
        if found.wire_type == SIZED and found.number <= 2:
            texts[found.number] = decode_name((yield from cursor.read(found.value)))
    return texts.get(1, ""), texts.get(2, "")


def _read_initializer(cursor: Cursor, end: int) -> ParseSteps[_Initializer]:
    initializer, found, start = _Initializer(), None, cursor.position
    while found := (yield from next_field(cursor, found, end)):
        if found.number in _TYPED_FIELDS:
            if initializer.typed is None:
                initializer.typed = range(start, found.end)
                if found.wire_type == SIZED:
                    initializer.packed = (found.number, range(cursor.position, found.end))
            else:
                initializer.typed = range(initializer.typed.start, found.end)
                initializer.packed = None
        else:
            yield from _read_initializer_field(initializer, cursor, found)
        start = found.end
    return initializer


def _read_initializer_field(
    initializer: _Initializer, cursor: Cursor, found: Field
) -> ParseSteps[None]:
    """Record in `initializer` what one field says, other than a typed field."""
    match found.number, found.wire_type:
        case Tensor.DIMS, wire.VARINT:
            initializer.dims.append(found.value)
        case Tensor.DIMS, wire.SIZED:
            while cursor.position < found.end and len(initializer.dims) <= limits.RANK:
                initializer.dims.append((yield from wire.read_varint(cursor)))
        case Tensor.DATA_TYPE, wire.VARINT:
            initializer.data_type = found.value
        case Tensor.NAME, wire.SIZED:
            initializer.name = decode_name((yield from cursor.read(found.value)))
        case Tensor.RAW, wire.SIZED:
            initializer.raw = range(cursor.position, found.end)
        case Tensor.EXTERNAL, wire.SIZED:
            key, value = yield from _read_pair(cursor, found.end)
            initializer.external[key] = value
        case Tensor.LOCATION, wire.VARINT:
            initializer.is_external = found.value == 1
        case Tensor.SEGMENT, _:
            raise FormatError("an initializer is stored in segments, which aiotensor does not read")
    limits.check("a tensor's rank", len(initializer.dims), limits.RANK)


def _tensor_entry(initializer: _Initializer, source: str, sizes: Mapping[str, int]) -> TensorEntry:
    """Return the entry for an initializer. `sizes` has the size of each external file."""
    shape, notes = tuple(initializer.dims), None
    if initializer.data_type in wire.PACKED_TYPES:
        label, bits = wire.PACKED_TYPES[initializer.data_type]
        tensor_nbytes("uint8", shape)  # validates the shape
        dtype, notes = "uint8", Notes(label, shape)
        shape = ((math.prod(shape) * bits + 7) // 8,)
    elif initializer.data_type in wire.DTYPES:
        dtype = wire.DTYPES[initializer.data_type]
    else:
        raise FormatError(
            f"tensor {initializer.name!r} has the unknown type {initializer.data_type}"
        )
    nbytes = tensor_nbytes(dtype, shape)
    extent = (
        _external_extent(initializer, nbytes, sizes)
        if initializer.is_external
        else _inline_extent(initializer, dtype, nbytes, source)
    )
    if not extent.decoder and extent.nbytes != nbytes:
        raise FormatError(
            f"tensor {initializer.name!r} has {extent.nbytes:,} bytes, "
            f"but its shape needs {nbytes:,}"
        )
    return TensorEntry(dtype, shape, nbytes, extent, notes=notes)


def _external_extent(initializer: _Initializer, nbytes: int, sizes: Mapping[str, int]) -> Extent:
    file = initializer.external["location"]
    offset = initializer.external.get("offset") or "0"
    length = initializer.external.get("length") or str(nbytes)
    if not all(text.isdecimal() and len(text) < 20 for text in (offset, length)):
        raise FormatError(f"the offset or length of tensor {initializer.name!r} is not a number")
    if int(offset) + int(length) > sizes[file]:
        raise FormatError(
            f"the file {file!r} is cut short: it ends before tensor {initializer.name!r} does"
        )
    return Extent(file, int(offset), int(length))


def _inline_extent(initializer: _Initializer, dtype: str, nbytes: int, source: str) -> Extent:
    """Return the extent of data that is in the model file. The caller checks its size."""
    number, width = _typed_field_for(dtype), ITEMSIZE[dtype]
    data = initializer.raw or range(0)
    if not initializer.raw and initializer.typed and nbytes:
        if (
            initializer.packed
            and initializer.packed[0] == number
            and number in (Tensor.FLOATS, Tensor.DOUBLES)
        ):
            data = initializer.packed[1]  # packed floats are little-endian elements already
        elif nbytes <= len(initializer.typed) * width:  # a value takes at least one byte
            decoder = Decoder(
                partial(_decode_typed_fields, initializer.name, number, width, nbytes), nbytes
            )
            return Extent(source, initializer.typed.start, len(initializer.typed), decoder=decoder)
    return Extent(source, data.start, len(data))


def _typed_field_for(dtype: str) -> Tensor:
    """Return the typed field in which ONNX stores values of `dtype`."""
    by_dtype = {
        Tensor.FLOATS: ("float32", "complex64"),
        Tensor.DOUBLES: ("float64", "complex128"),
        Tensor.INT64S: ("int64",),
        Tensor.UINT64S: ("uint32", "uint64"),
    }
    return next((number for number, dtypes in by_dtype.items() if dtype in dtypes), Tensor.INT32S)


def _decode_typed_fields(
    name: str, number: int, width: int, nbytes: int, fields: memoryview
) -> Any:
    """Return the `nbytes` of little-endian elements that the fields numbered `number` hold.

    `fields` is a run of whole fields from a tensor's message. The values may be packed, or each may
    be a field of its own.
    """
    payload, cursor, found = bytearray(), Cursor.from_bytes(bytes(fields)), None
    while found := run_in_memory(next_field(cursor, found, cursor.size)):
        if found.number == number:
            if found.wire_type == wire.VARINT:
                payload += wire.encode_varint(found.value)
            else:
                payload += fields[cursor.position : found.end]
    is_fixed = number in (Tensor.FLOATS, Tensor.DOUBLES)
    values = payload if is_fixed else _decode_varints(payload, width)
    if values is None or len(values) != nbytes:
        raise FormatError(
            f"tensor {name!r} does not have the number of values that its shape needs"
        )
    return values


def _decode_varints(payload: bytearray, width: int) -> bytearray | None:
    """Convert varints to elements of `width` bytes. Return None if they are malformed.

    The low bytes of a varint's value are the element's bits, whatever the dtype is.
    """
    import numpy  # a slow import, which listing a file's tensors should not wait for

    values, rest = bytearray(), numpy.frombuffer(payload, "u1")
    while len(rest):
        ends = numpy.flatnonzero(rest[:_VARINT_STEP_NBYTES] < 0x80) + 1
        lengths = numpy.diff(ends, prepend=0)
        if not len(ends) or lengths.max() > 10:
            return None
        varints, rest, starts = rest[: ends[-1]], rest[ends[-1] :], ends - lengths
        shifts = (numpy.arange(len(varints)) - numpy.repeat(starts, lengths)).astype("u8") * 7
        groups = (varints & 0x7F).astype("u8") << shifts
        values += numpy.bitwise_or.reduceat(groups, starts).astype(f"<u{width}").tobytes()
    return values
