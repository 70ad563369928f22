"""protobuf's wire format, and the numbers that ONNX gives its fields and types."""

from enum import IntEnum
from typing import NamedTuple

from aiotensor.core.errors import FormatError
from aiotensor.format.cursor import Cursor
from aiotensor.format.parsing import ParseSteps

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5


class Model(IntEnum):
    IR_VERSION = 1
    PRODUCER = 2
    GRAPH = 7
    OPSET = 8
    METADATA = 14


class Graph(IntEnum):
    NODE = 1
    NAME = 2
    INITIALIZER = 5
    SPARSE_INITIALIZER = 15


class Tensor(IntEnum):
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
PACKED_TYPES = {
    21: ("UINT4", 4), 22: ("INT4", 4), 23: ("FLOAT4E2M1", 4), 25: ("UINT2", 2), 26: ("INT2", 2),
    27: ("FLOAT6E2M3", 6), 28: ("FLOAT6E3M2", 6),
}  # fmt: skip
"""Those that torch lacks: their names, and their widths in bits."""
STRING = 8


class Field(NamedTuple):
    number: int
    wire: int
    value: int
    """A varint's value, or else the size of what the cursor has been left at the start of."""
    end: int


def read_varint(cursor: Cursor) -> ParseSteps[int]:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = yield from cursor.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise FormatError("the file is damaged: a number is over 10 bytes long")


def next_field(cursor: Cursor, previous: Field | None, end: int) -> ParseSteps[Field | None]:
    """The field after `previous`, however much of that was read, in a message up to `end`."""
    if previous:
        cursor.skip(previous.end - cursor.position)
    if cursor.position == end:
        return None
    number, wire = divmod((yield from read_varint(cursor)), 8)
    if not number or wire not in (VARINT, FIXED64, SIZED, FIXED32):
        raise FormatError("the file is damaged, or is not ONNX: a field has no known type")
    value = {FIXED64: 8, FIXED32: 4}.get(wire) or (yield from read_varint(cursor))
    field = Field(number, wire, value, cursor.position + (0 if wire == VARINT else value))
    if field.end > end:
        raise FormatError("the file is cut short or damaged: a field runs past its message")
    return field


def varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encoded(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3 | VARINT) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | SIZED) + varint(len(data)) + data
