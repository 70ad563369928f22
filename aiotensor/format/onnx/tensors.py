"""Turning a `TensorProto` into a tensor entry.

A tensor's data is in one of three places: in its `raw_data` field, in an external file, or in a
"typed field" such as `float_data` or `int32_data`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor, run_in_memory
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Decoder, Extent, Notes, TensorEntry, tensor_nbytes
from aiotensor.format.onnx import wire
from aiotensor.format.onnx.wire import SIZED, Field, Tensor, next_field
from aiotensor.format.parsing import ParseSteps

# Varints are decoded this many bytes at a time, because each byte takes tens of bytes of memory.
_VARINT_STEP_NBYTES = 256 << 10
_TYPED_FIELDS = (Tensor.FLOATS, Tensor.INT32S, Tensor.INT64S, Tensor.DOUBLES, Tensor.UINT64S)


@dataclass
class TensorProto:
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
    typed_number: int | None = None
    """The number of the fields in `typed`, if they are an attribute's and not a tensor's."""

    def add_typed_field(self, found: Field) -> None:
        if self.typed is None:
            self.typed = range(found.start, found.end)
            if found.wire_type == SIZED:
                self.packed = (found.number, range(found.end - found.value, found.end))
        else:
            self.typed, self.packed = range(self.typed.start, found.end), None


def read_tensor(cursor: Cursor, end: int) -> ParseSteps[TensorProto]:
    proto, found = TensorProto(), None
    while found := (yield from next_field(cursor, found, end)):
        if found.number in _TYPED_FIELDS:
            proto.add_typed_field(found)
        else:
            yield from _read_field(proto, cursor, found)
    return proto


def _read_field(proto: TensorProto, cursor: Cursor, found: Field) -> ParseSteps[None]:
    """Record in `proto` what one field says, other than a typed field."""
    match found.number, found.wire_type:
        case Tensor.DIMS, wire.VARINT:
            proto.dims.append(found.value)
        case Tensor.DIMS, wire.SIZED:
            packed, position = (yield from cursor.read(found.value)), 0
            while position < len(packed) and len(proto.dims) <= limits.RANK:
                length, position = wire.decode_varint(packed, position)
                proto.dims.append(length)
        case Tensor.DATA_TYPE, wire.VARINT:
            proto.data_type = found.value
        case Tensor.NAME, wire.SIZED:
            proto.name = yield from wire.read_text(cursor, found)
        case Tensor.RAW, wire.SIZED:
            proto.raw = range(cursor.position, found.end)
        case Tensor.EXTERNAL, wire.SIZED:
            key, value = yield from wire.read_pair(cursor, found.end)
            proto.external[key] = value
        case Tensor.LOCATION, wire.VARINT:
            proto.is_external = found.value == 1
        case Tensor.SEGMENT, _:
            raise FormatError("a tensor is stored in segments, which aiotensor does not read")
    limits.check("a tensor's rank", len(proto.dims), limits.RANK)


def tensor_entry(proto: TensorProto, source: str, sizes: Mapping[str, int]) -> TensorEntry:
    """Return the entry for a tensor. `sizes` has the size of each external file."""
    shape, notes = tuple(proto.dims), None
    if proto.data_type in wire.PACKED_TYPES:
        label, bits = wire.PACKED_TYPES[proto.data_type]
        tensor_nbytes("uint8", shape)  # validates the shape
        dtype, notes = "uint8", Notes(label, shape)
        shape = ((math.prod(shape) * bits + 7) // 8,)
    elif proto.data_type in wire.DTYPES:
        dtype = wire.DTYPES[proto.data_type]
    else:
        raise FormatError(f"tensor {proto.name!r} has the unknown type {proto.data_type}")
    nbytes = tensor_nbytes(dtype, shape)
    extent = (
        _external_extent(proto, nbytes, sizes)
        if proto.is_external
        else _inline_extent(proto, dtype, nbytes, source)
    )
    if not extent.decoder and extent.nbytes != nbytes:
        raise FormatError(
            f"tensor {proto.name!r} has {extent.nbytes:,} bytes, but its shape needs {nbytes:,}"
        )
    return TensorEntry(dtype, shape, nbytes, extent, notes=notes)


def _external_extent(proto: TensorProto, nbytes: int, sizes: Mapping[str, int]) -> Extent:
    file = proto.external["location"]
    offset = proto.external.get("offset") or "0"
    length = proto.external.get("length") or str(nbytes)
    if not all(text.isdecimal() and len(text) < 20 for text in (offset, length)):
        raise FormatError(f"the offset or length of tensor {proto.name!r} is not a number")
    if int(offset) + int(length) > sizes[file]:
        raise FormatError(
            f"the file {file!r} is cut short: it ends before tensor {proto.name!r} does"
        )
    return Extent(file, int(offset), int(length))


def _inline_extent(proto: TensorProto, dtype: str, nbytes: int, source: str) -> Extent:
    """Return the extent of data that is in the model file. The caller checks its size."""
    number, width = proto.typed_number or _typed_field_for(dtype), ITEMSIZE[dtype]
    is_fixed = _typed_field_for(dtype) in (Tensor.FLOATS, Tensor.DOUBLES)
    data = proto.raw or range(0)
    if not proto.raw and proto.typed and nbytes:
        if proto.packed and proto.packed[0] == number and is_fixed:
            data = proto.packed[1]  # packed floats are little-endian elements already
        elif nbytes <= len(proto.typed) * width:  # a value takes at least one byte
            decoder = Decoder(
                partial(_decode_typed_fields, proto.name, number, is_fixed, width, nbytes), nbytes
            )
            return Extent(source, proto.typed.start, len(proto.typed), decoder=decoder)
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
    name: str, number: int, is_fixed: bool, width: int, nbytes: int, fields: memoryview
) -> Any:
    """Return the `nbytes` of little-endian elements that the fields numbered `number` hold.

    `fields` is a run of whole fields from a tensor's message. The values may be packed, or each may
    be a field of its own. They are floats if `is_fixed`, and otherwise varints.
    """
    payload, cursor, found = bytearray(), Cursor.from_bytes(bytes(fields)), None
    while found := run_in_memory(next_field(cursor, found, cursor.size)):
        if found.number == number:
            if found.wire_type == wire.VARINT:
                payload += wire.encode_varint(found.value)
            else:
                payload += fields[cursor.position : found.end]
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
