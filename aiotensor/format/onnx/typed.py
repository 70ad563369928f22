"""Values in a tensor's typed fields, decoded to plain elements."""

from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format.cursor import Cursor, at_once
from aiotensor.format.onnx import wire
from aiotensor.format.onnx.wire import Tensor

_BLOCK_NBYTES = 256 << 10  # decoding takes tens of bytes for each


def field_for(dtype: str) -> Tensor:
    by_dtype = {
        Tensor.FLOATS: ("float32", "complex64"),
        Tensor.DOUBLES: ("float64", "complex128"),
        Tensor.INT64S: ("int64",),
        Tensor.UINT64S: ("uint32", "uint64"),
    }
    return next((field for field, dtypes in by_dtype.items() if dtype in dtypes), Tensor.INT32S)


def decode(name: str, number: int, width: int, nbytes: int, fields: memoryview) -> Any:
    """`fields` is a stretch of a tensor's message, where values may be packed or one by one."""
    payload, cursor, field = bytearray(), Cursor.over(bytes(fields)), None
    while field := at_once(wire.next_field(cursor, field, cursor.size)):
        if field.number == number:
            is_varint = field.wire == wire.VARINT
            payload += (
                wire.varint(field.value) if is_varint else fields[cursor.position : field.end]
            )
    is_fixed = number in (Tensor.FLOATS, Tensor.DOUBLES)
    values = payload if is_fixed else _from_varints(payload, width)
    if values is None or len(values) != nbytes:
        raise FormatError(
            f"tensor {name!r} does not have the number of values that its shape needs"
        )
    return values


def _from_varints(payload: bytearray, width: int) -> bytearray | None:
    """The low bytes of each value are its plain form, whatever the type."""
    import numpy  # only here, as listing a file has to start quickly

    values, rest = bytearray(), numpy.frombuffer(payload, "u1")
    while len(rest):
        ends = numpy.flatnonzero(rest[:_BLOCK_NBYTES] < 0x80) + 1
        lengths = numpy.diff(ends, prepend=0)
        if not len(ends) or lengths.max() > 10:
            return None
        block, rest, starts = rest[: ends[-1]], rest[ends[-1] :], ends - lengths
        shifts = (numpy.arange(len(block)) - numpy.repeat(starts, lengths)).astype("u8") * 7
        groups = (block & 0x7F).astype("u8") << shifts
        values += numpy.bitwise_or.reduceat(groups, starts).astype(f"<u{width}").tobytes()
    return values
