"""Reading GGUF, the format of llama.cpp.

A file has a header with typed metadata and a list of tensors, and then the tensors' data, each
padded to an alignment. The header does not state its own length. A split model is several such
files, which are found by the numbers in their names.
"""

import json
import math
import re
import struct
from dataclasses import dataclass, replace
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor, decode_name
from aiotensor.format.manifest import (
    Extent,
    Manifest,
    Notes,
    Skipped,
    TensorEntry,
    big_endian_decoder,
    tensor_nbytes,
)
from aiotensor.format.parsing import ObjectInfo, Parser, ParseSteps, Shards
from aiotensor.format.trailing import trailing_bytes_error

MAX_HEADER_NBYTES = 256 << 20
MAX_VALUES = 10_000_000
"""The limit on metadata values, counting each element of an array. A large vocabulary has 1M."""
MAX_KEYS = 100_000

_MAGIC = b"GGUF"
_DEFAULT_ALIGNMENT = 32
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)

# The types of metadata values by number: the name, and the `struct` format if the size is fixed.
_VALUE_TYPES = (
    ("uint8", "B"), ("int8", "b"), ("uint16", "H"), ("int16", "h"), ("uint32", "I"), ("int32", "i"),
    ("float32", "f"), ("bool", "?"), ("string", ""), ("array", ""), ("uint64", "Q"), ("int64", "q"),
    ("float64", "d"),
)  # fmt: skip
_DTYPES = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
}  # fmt: skip
# The quantized types by number: the name, and the elements and bytes of one block.
_BLOCK_TYPES = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56), 34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip


@dataclass(frozen=True)
class _TensorRecord:
    """A tensor as the header lists it."""

    name: str
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    type_number: int
    offset: int
    """Counted from the start of the data."""


def looks_like(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def parse(stored: ObjectInfo) -> Parser:
    manifest = yield from _parse_one_file(stored)
    count = _integer(manifest, "split.count", 1)  # 0 in a file that was merged from its parts
    if stored.name or count <= 1:
        return manifest
    if number := _integer(manifest, "split.no", 0):
        what = f"the other parts of a split model, of which this is part {number + 1} of {count}"
        return replace(manifest, skipped=[Skipped(what, "open the first part to get them all")])
    return (yield from _join_parts(manifest, stored.file_name, count))


def _parse_one_file(stored: ObjectInfo) -> Parser:
    header = _HeaderReader(stored)
    tensor_count, key_count = yield from header.read_start()
    metadata, types = yield from header.read_metadata(key_count)
    records = yield from header.read_tensor_records(tensor_count)
    manifest = Manifest(
        "gguf", {}, metadata, unverifiable="it has no checksums", metadata_types=types
    )
    alignment = _integer(manifest, "general.alignment", _DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise FormatError(f"the alignment {alignment} is not a power of two")
    data_offset = header.position + -header.position % alignment
    entries = _lay_out(records, stored, data_offset, alignment, header.is_big_endian)
    return replace(manifest, tree=entries)


def _integer(manifest: Manifest, key: str, default: int) -> int:
    """Return a metadata value that must be an integer and not negative."""
    if key not in manifest.metadata:
        return default
    if key not in manifest.metadata_types or not manifest.metadata[key].isdigit():
        raise FormatError(f"the metadata value {key!r} is not a count")
    return int(manifest.metadata[key])


class _HeaderReader:
    """Reads the fields of a header in order, in the file's byte order."""

    def __init__(self, stored: ObjectInfo) -> None:
        self._cursor = Cursor(stored)
        # A version is a small number, so its first bytes are zero only if it is big-endian.
        self.is_big_endian = stored.head[4:6] == b"\0\0"
        self._order = ">" if self.is_big_endian else "<"
        self._value_count = 0

    @property
    def position(self) -> int:
        return self._cursor.position

    def read_start(self) -> ParseSteps[tuple[int, int]]:
        """Check the version, and return the number of tensors and of metadata keys."""
        _, version = yield from self._unpack("4sI")
        if version not in (2, 3):
            raise FormatError(f"this is GGUF version {version}; only versions 2 and 3 can be read")
        tensor_count, key_count = yield from self._unpack("QQ")
        limits.check("the tensor count", tensor_count, limits.TENSORS)
        limits.check("the number of metadata keys", key_count, MAX_KEYS)
        return tensor_count, key_count

    def read_metadata(self, count: int) -> ParseSteps[tuple[dict[str, str], dict[str, str]]]:
        """Return the values for `Manifest.metadata` and `Manifest.metadata_types`."""
        metadata, types = {}, {}
        for _ in range(count):
            key = decode_name((yield from self._read_string()))
            if key in metadata:
                raise FormatError(f"the metadata has the key {key[:200]!r} twice")
            (type_number,) = yield from self._unpack("I")
            type_name, [value] = yield from self._read_values(type_number, 1, 0)
            if type_name == "string":
                metadata[key] = value
            else:
                metadata[key], types[key] = json.dumps(value, ensure_ascii=False), type_name
        return metadata, types

    def read_tensor_records(self, count: int) -> ParseSteps[list[_TensorRecord]]:
        records: dict[str, _TensorRecord] = {}
        for _ in range(count):
            name = decode_name((yield from self._read_string()))
            if name in records:
                raise FormatError(f"two tensors are named {name[:200]!r}")
            (rank,) = yield from self._unpack("I")
            limits.check("a tensor's rank", rank, limits.RANK)
            *lengths, type_number, offset = yield from self._unpack(f"{rank}QIQ")
            records[name] = _TensorRecord(name, tuple(reversed(lengths)), type_number, offset)
        return list(records.values())

    def _read_values(
        self, type_number: int, count: int, depth: int
    ) -> ParseSteps[tuple[str, list[Any]]]:
        """Read `count` values of one type. Return the type's name, and the values."""
        if type_number >= len(_VALUE_TYPES):
            raise FormatError(f"the metadata has a value of the unknown type {type_number}")
        self._value_count += count
        limits.check("the number of metadata values", self._value_count, MAX_VALUES)
        type_name, layout = _VALUE_TYPES[type_number]
        if layout:
            return type_name, list((yield from self._unpack(f"{count}{layout}")))
        if type_name == "string":
            return type_name, (yield from self._read_texts(count))
        limits.check("the nesting depth", depth + 1, limits.NESTING)
        arrays, names = [], set()
        for _ in range(count):
            element_type, length = yield from self._unpack("IQ")
            element_name, elements = yield from self._read_values(element_type, length, depth + 1)
            arrays.append(elements)
            names.add(f"array[{element_name}]")
        return names.pop() if len(names) == 1 else "array", arrays

    def _read_texts(self, count: int) -> ParseSteps[list[str]]:
        """Read strings. A vocabulary has many, so those already fetched are cut out in one loop."""
        unpack_length = struct.Struct(f"{self._order}Q").unpack_from
        strings: list[bytes] = []
        while len(strings) < count:
            strings.append((yield from self._read_string()))
            buffer, first = self._cursor.buffered()
            position, size = first, len(buffer)
            for _ in range(count - len(strings)):
                start = position + 8
                if start > size or (end := start + unpack_length(buffer, position)[0]) > size:
                    break
                strings.append(buffer[start:end])
                position = end
            self._cursor.skip(position - first)
        # Some vocabularies have tokens that are only part of a character.
        return [string.decode(errors="backslashreplace") for string in strings]

    def _read_string(self) -> ParseSteps[bytes]:
        (nbytes,) = yield from self._unpack("Q")
        return (yield from self._read(nbytes))

    def _unpack(self, layout: str) -> ParseSteps[tuple[Any, ...]]:
        layout = self._order + layout
        return struct.unpack(layout, (yield from self._read(struct.calcsize(layout))))

    def _read(self, nbytes: int) -> ParseSteps[bytes]:
        end = self.position + nbytes
        if end <= self._cursor.size:  # otherwise the cursor reports the file as cut short
            limits.check("the size of the header", end, MAX_HEADER_NBYTES)
        return self._cursor.read(nbytes)


def _lay_out(
    records: list[_TensorRecord],
    stored: ObjectInfo,
    data_offset: int,
    alignment: int,
    is_big_endian: bool,
) -> dict[str, TensorEntry]:
    """Return the entries, after checking that they and their padding fill the rest of the file.

    The file has no checksums, so this is the only check that can notice a damaged shape or offset.
    """
    in_file_order = sorted(records, key=lambda record: (record.offset, 0 not in record.shape))
    starts = [data_offset + record.offset for record in in_file_order]
    entries, position = {}, data_offset
    for record, start, limit in zip(
        in_file_order, starts, [*starts[1:], stored.size], strict=False
    ):
        if start != position:
            raise FormatError(f"tensor {record.name[:200]!r} overlaps another or leaves a gap")
        room = Extent(stored.name, start, max(0, limit - start))
        entry = entries[record.name] = _entry_for(record, room, is_big_endian)
        if start + entry.nbytes > stored.size:
            raise FormatError(f"the file is cut short: it lacks data of {record.name[:200]!r}")
        position += entry.nbytes + -entry.nbytes % alignment
    if stored.size > position:
        raise trailing_bytes_error(stored.size, position)
    return {record.name: entries[record.name] for record in records}


def _entry_for(record: _TensorRecord, room: Extent, is_big_endian: bool) -> TensorEntry:
    """Describe one tensor. `room` reaches from its data to the next tensor's."""
    shape = record.shape
    if dtype := _DTYPES.get(record.type_number):
        nbytes = tensor_nbytes(dtype, shape)
        decoder = big_endian_decoder(dtype, nbytes) if is_big_endian else None
        extent = Extent(room.source, room.offset, nbytes, decoder=decoder)
        return TensorEntry(dtype, shape, nbytes, extent)
    tensor_nbytes("uint8", shape)  # checks the lengths
    if record.type_number in _BLOCK_TYPES:
        type_name, block_length, block_nbytes = _BLOCK_TYPES[record.type_number]
        if not shape or shape[-1] % block_length:
            raise FormatError(
                f"the rows of tensor {record.name[:200]!r} are not whole {type_name} blocks"
            )
        byte_shape = (*shape[:-1], shape[-1] // block_length * block_nbytes)
    else:
        # ggml and its forks keep adding types. Such a tensor should not block the others.
        type_name, byte_shape = f"type {record.type_number}", (room.nbytes,)
        if math.prod(shape) and not room.nbytes:
            raise FormatError(f"the file is cut short: it lacks data of {record.name[:200]!r}")
    nbytes = tensor_nbytes("uint8", byte_shape)
    # Blocks are returned as they are stored, so their byte order has to stay with them.
    notes = Notes(f"{type_name} big-endian" if is_big_endian else type_name, shape)
    extent = Extent(room.source, room.offset, nbytes)
    return TensorEntry("uint8", byte_shape, nbytes, extent, notes=notes)


def _join_parts(first: Manifest, file_name: str, count: int) -> Parser:
    """Open the other parts of a split model, and return a manifest with all their tensors."""
    limits.check("the number of files", count, limits.SHARDS)
    match = _SPLIT_NAME.fullmatch(file_name)
    if not match:
        raise FormatError(
            f"this is the first of {count} parts of a split GGUF model; for the others to be "
            f"found, it needs a name that ends in -00001-of-{count:05}.gguf"
        )
    names = [f"{match[1]}-{number:05}-of-{count:05}{match[2]}" for number in range(2, count + 1)]
    parts = yield Shards(names)
    entries = dict(first.tree)
    for number, name in enumerate(names, 1):
        part = parts[name]
        place = (_integer(part, "split.no", 0), _integer(part, "split.count", 1))
        if part.format != "gguf" or place != (number, count):
            raise FormatError(f"{name!r} is not part {number + 1} of {count} of a GGUF model")
        if repeated := entries.keys() & part.tree.keys():
            raise FormatError(f"tensor {min(repeated)[:200]!r} is in two parts of the model")
        entries |= part.tree
        limits.check("the tensor count", len(entries), limits.TENSORS)
    expected = _integer(first, "split.tensors.count", len(entries))
    if len(entries) != expected:
        raise FormatError(f"the parts hold {len(entries):,} tensors, expected {expected:,}")
    return replace(first, tree=entries)
