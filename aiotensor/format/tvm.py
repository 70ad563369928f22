"""Reading and writing Apache TVM's `.params` format.

A file lists all names first. Each tensor then follows with a header of its own. There is no table
of offsets, so the parser has to visit every tensor's header.
"""

import struct

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor, decode_name
from aiotensor.format.encoding import (
    OutputFiles,
    SequentialEncoder,
    WriteSettings,
    flat_entries,
    unsupported_dtype_error,
)
from aiotensor.format.manifest import Extent, Manifest, TensorEntry, Tree, tensor_nbytes
from aiotensor.format.parsing import ObjectInfo, Parser, ParseSteps
from aiotensor.format.trailing import trailing_bytes_error

_FILE_MAGIC = 0xF7E58D4F05049CB7
_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_TENSOR_HEADER = "QQiiiBBH"  # magic, reserved, device type and id, rank, code, bits, lanes
_CPU = 1
# The keys are (type code, bits).
_DTYPES = {
    (1, 1): "bool",  # the code up to TVM 0.22; a bool takes one byte under either code
    (6, 8): "bool",
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def looks_like(head: bytes) -> bool:
    return head.startswith(struct.pack("<Q", _FILE_MAGIC))


def parse(stored: ObjectInfo) -> Parser:
    cursor = Cursor(stored)
    _, _, count = yield from cursor.unpack("QQQ")
    limits.check("the tensor count", count, limits.TENSORS)
    names = []
    for _ in range(count):
        names.append(decode_name((yield from cursor.read_prefixed("Q"))))
        limits.check("the size of the names", cursor.position, limits.INDEX_NBYTES)
    if (yield from cursor.unpack("Q")) != (count,) or len(set(names)) != count:
        raise FormatError("the file does not have one tensor for each name")
    entries = {}
    for name in names:
        entries[name] = yield from _read_entry(name, cursor, stored.name)
    if cursor.position != stored.size:
        raise trailing_bytes_error(stored.size, cursor.position)
    return Manifest("tvm", entries, unverifiable="it has no checksums")


def _read_entry(name: str, cursor: Cursor, source: str) -> ParseSteps[TensorEntry]:
    """Read the tensor header at the cursor, and move the cursor past the tensor's data."""
    magic, _, _, _, rank, code, bits, lanes = yield from cursor.unpack(_TENSOR_HEADER)
    if magic != _TENSOR_MAGIC or rank < 0:
        raise FormatError(f"the header of tensor {name!r} is damaged")
    if (code, bits) not in _DTYPES or lanes != 1:
        raise FormatError(
            f"tensor {name!r} has a type that torch lacks: code {code}, {bits} bits, {lanes} lanes"
        )
    limits.check("a tensor's rank", rank, limits.RANK)
    *shape, nbytes = yield from cursor.unpack(f"{rank + 1}q")
    dtype = _DTYPES[code, bits]
    if nbytes != tensor_nbytes(dtype, shape):
        raise FormatError(f"tensor {name!r} has {nbytes:,} bytes, which does not fit its shape")
    return TensorEntry(dtype, tuple(shape), nbytes, Extent(source, cursor.skip(nbytes), nbytes))


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    entries = flat_entries(structure, "TVM")
    # The entry "format": "pt" describes a safetensors file, not the weights, so it is dropped.
    if lost := [key for key, text in settings.metadata.items() if (key, text) != ("format", "pt")]:
        raise ValueError(f"TVM cannot hold the metadata {lost[:5]}; metadata={{}} leaves it out")
    encoder = SequentialEncoder()
    encoder.add_bytes(struct.pack("<QQQ", _FILE_MAGIC, 0, len(entries)))
    for encoded in map(str.encode, entries):
        encoder.add_bytes(struct.pack("<Q", len(encoded)) + encoded)
    encoder.add_bytes(struct.pack("<Q", len(entries)))
    for name, entry in entries.items():
        if entry.dtype not in _CODES or (entry.notes and entry.notes.raw_dtype):
            raise unsupported_dtype_error(name, entry, "TVM")
        if entry.notes and entry.notes.param_id is not None:
            raise ValueError(f"TVM cannot hold the id of {name!r}; metadata={{}} leaves ids out")
        if not entry.nbytes and entry.shape[0]:
            raise ValueError(
                f"TVM could not read {name!r}: it is empty, but not in its first dimension"
            )
        rank = len(entry.shape)
        code, bits = _CODES[entry.dtype]
        encoder.add_bytes(
            struct.pack(f"<{_TENSOR_HEADER}", _TENSOR_MAGIC, 0, _CPU, 0, rank, code, bits, 1)
        )
        encoder.add_bytes(struct.pack(f"<{rank + 1}q", *entry.shape, entry.nbytes))
        encoder.add_tensor(entry)
    return OutputFiles.single(encoder)
