"""protobuf's wire format, and the numbers that ONNX assigns to its fields and types."""

from enum import IntEnum
from typing import NamedTuple

from aiotensor.core.errors import FormatError
from aiotensor.format.cursor import Cursor, decode_name
from aiotensor.format.parsing import ParseSteps

# protobuf's wire types. A SIZED field is a length followed by that many bytes.
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5


class Model(IntEnum):
    """Field numbers of `ModelProto`."""

    IR_VERSION = 1
    PRODUCER = 2
    GRAPH = 7
    OPSET = 8
    METADATA = 14
    TRAINING_INFO = 20
    FUNCTION = 25


class Graph(IntEnum):
    """Field numbers of `GraphProto`."""

    NODE = 1
    NAME = 2
    INITIALIZER = 5
    SPARSE_INITIALIZER = 15


class Function(IntEnum):
    """Field numbers of `FunctionProto`."""

    NAME = 1
    NODE = 7
    ATTRIBUTE = 11


class Node(IntEnum):
    """Field numbers of `NodeProto`."""

    OUTPUT = 2
    NAME = 3
    OP_TYPE = 4
    ATTRIBUTE = 5
    DOMAIN = 7


class Attribute(IntEnum):
    """Field numbers of `AttributeProto`."""

    NAME = 1
    FLOAT = 2
    INT = 3
    STRING = 4
    TENSOR = 5
    GRAPH = 6
    FLOATS = 7
    INTS = 8
    STRINGS = 9
    TENSORS = 10
    GRAPHS = 11
    TYPE = 20
    SPARSE_TENSOR = 22
    SPARSE_TENSORS = 23


class Tensor(IntEnum):
    """Field numbers of `TensorProto`."""

    DIMS = 1
    DATA_TYPE = 2
    SEGMENT = 3
    FLOATS = 4
    INT32S = 5
    INT64S = 7
    NAME = 8
    RAW = 9
    DOUBLES = 10
    UINT64S = 11
    EXTERNAL = 13
    LOCATION = 14


DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64",
    15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz",
    19: "float8_e5m2", 20: "float8_e5m2fnuz", 24: "float8_e8m0fnu",
}  # fmt: skip
"""torch's name for each ONNX data type that torch has."""
PACKED_TYPES = {
    21: ("UINT4", 4), 22: ("INT4", 4), 23: ("FLOAT4E2M1", 4), 25: ("UINT2", 2), 26: ("INT2", 2),
    27: ("FLOAT6E2M3", 6), 28: ("FLOAT6E3M2", 6),
}  # fmt: skip
"""The name and the width in bits of each ONNX data type that torch lacks."""
# The ONNX data types of tensors of float32, of int64 and of strings.
FLOAT, INT64, STRING = 1, 7, 8

_MAX_VARINT_NBYTES = 10
_FIXED_NBYTES = {FIXED64: 8, FIXED32: 4}


class Field(NamedTuple):
    """One field of a message, as `next_field` found it."""

    number: int
    wire_type: int
    value: int
    """The value of a varint. For other wire types, the size of the payload."""
    start: int
    """The position of the field's key."""
    end: int
    """The position just after the field."""


def decode_varint(data: bytes, start: int) -> tuple[int, int]:
    """Return the value of the varint at `start`, and the position after it."""
    value = shift = 0
    for byte in data[start : start + _MAX_VARINT_NBYTES]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, start + shift // 7
    raise FormatError("the file is cut short or damaged: a number has no end")


def next_field(cursor: Cursor, previous: Field | None, end: int) -> ParseSteps[Field | None]:
    """Return the next field of a message that ends at `end`, or None after the last field.

    The cursor first skips whatever has not been read of `previous`. It is left at the start of the
    new field's payload, or after the value of a varint.
    """
    if previous:
        cursor.position = previous.end
    start = cursor.position
    if start == end:
        return None
    # One read for the key and the value, because a large graph has very many fields.
    head = yield from cursor.read(min(2 * _MAX_VARINT_NBYTES, end - start))
    key, head_nbytes = decode_varint(head, 0)
    number, wire_type = divmod(key, 8)
    if not number or wire_type not in (VARINT, FIXED64, SIZED, FIXED32):
        raise FormatError("the file is damaged, or is not ONNX: a field has no known type")
    if wire_type in _FIXED_NBYTES:
        value = _FIXED_NBYTES[wire_type]
    else:
        value, head_nbytes = decode_varint(head, head_nbytes)
    cursor.position = start + head_nbytes
    field_end = cursor.position + (0 if wire_type == VARINT else value)
    field = Field(number, wire_type, value, start, field_end)
    if field.end > end:
        raise FormatError("the file is cut short or damaged: a field runs past its message")
    return field


def split_fields(message: bytes) -> list[tuple[int, bytes]] | None:
    """Return the number of each field of a message in memory, with its payload if it is SIZED.

    Returns None for a malformed message, and leaves it to `next_field` to say what is wrong.
    """
    fields, position, end = [], 0, len(message)
    try:
        while position < end:
            key, payload = message[position], b""
            key, position = (key, position + 1) if key < 0x80 else decode_varint(message, position)
            if key & 7 in (VARINT, SIZED):
                value = message[position]
                value, position = (
                    (value, position + 1) if value < 0x80 else decode_varint(message, position)
                )
                if key & 7 == SIZED:
                    payload, position = message[position : position + value], position + value
            else:
                position += _FIXED_NBYTES[key & 7]
            fields.append((key >> 3, payload))
    except (LookupError, FormatError):
        return None
    return fields if position == end else None


def read_text(cursor: Cursor, found: Field) -> ParseSteps[str]:
    return decode_name((yield from cursor.read(found.value)))


def read_pair(cursor: Cursor, end: int) -> ParseSteps[tuple[str, str]]:
    """Read a `StringStringEntryProto`, and return its key and value."""
    texts, found = {}, None
    while found := (yield from next_field(cursor, found, end)):
        if found.wire_type == SIZED and found.number <= 2:
            texts[found.number] = yield from read_text(cursor, found)
    return texts.get(1, ""), texts.get(2, "")


def encode_varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encode_field(number: int, value: int | str | bytes) -> bytes:
    """Encode an integer as a varint field, or text or bytes as a length-prefixed field."""
    if isinstance(value, int):
        return encode_varint(number << 3 | VARINT) + encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return encode_varint(number << 3 | SIZED) + encode_varint(len(data)) + data
