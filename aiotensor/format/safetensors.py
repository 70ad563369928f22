"""Reading and writing safetensors files.

A file has an 8-byte length, a JSON header of that length, and then the tensors without gaps.

aiotensor stores its chunk checksums in one entry of the header's metadata. Other tools copy
metadata onto weights that they have changed. The entry therefore includes a hash of the layout
(names, dtypes and shapes), and the checksums are ignored if the file's layout is different.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
import xxhash

from aiotensor.core.errors import FormatError
from aiotensor.format import checksums, companions, limits, shards, torchao
from aiotensor.format.checksums import ALGORITHMS, Checksums, count_chunks
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.encoding import (
    Encoder,
    OutputFiles,
    Placement,
    WriteSettings,
    flat_entries,
    split_into_shards,
    unsupported_dtype_error,
)
from aiotensor.format.manifest import (
    Extent,
    Manifest,
    Notes,
    TensorEntry,
    Tree,
    metadata_with_notes,
    move_notes_to_entries,
    tensor_nbytes,
)
from aiotensor.format.parsing import ObjectInfo, Parser, Span, load_json_object
from aiotensor.format.trailing import trailing_bytes_error

_LENGTH = struct.Struct("<Q")
_METADATA_KEY = "__metadata__"
_CHECKSUMS_KEY = "aiotensor.checksums"
# This dtype packs two values into a byte. A header's shape counts values, and torch's counts bytes.
_FLOAT4 = "float4_e2m1fn_x2"
_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": _FLOAT4,
}
_LABELS = {dtype: label for label, dtype in _DTYPES.items()}
# The width in bits of the dtypes that torch lacks, which load as raw bytes.
_PACKED_BITS = {"F6_E2M3": 6, "F6_E3M2": 6}
_ADVICE = "if another tool changed the weights and kept the metadata, load with verify=False"


class _Record(msgspec.Struct, gc=False):
    """A tensor in the header. Its offsets count from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _ChecksumRecord(msgspec.Struct, omit_defaults=True):
    """The value of the metadata entry that holds the checksums, stored as JSON."""

    checksum: str
    """The name of the algorithm."""
    chunk_nbytes: int
    layout: str
    """The `_layout_hash` of the file that the checksums were computed for."""
    added_format: bool
    """True if the writer added the metadata entry "format", which the reader then removes."""
    checksums: bytes
    torchao: bool = False
    """True if the writer took quantized weights apart. Parts that a caller made stay parts."""


def looks_like(head: bytes) -> bool:
    # The format has no magic number. The two high bytes of any plausible header length are zero,
    # whereas a text file has no zero bytes.
    return len(head) > 9 and head[6:8] == b"\0\0" and head[8:9] in b"{ \t\r\n"


def parse(stored: ObjectInfo) -> Parser:
    (header_nbytes,) = _LENGTH.unpack_from(stored.head)
    limits.check("the header size", header_nbytes, limits.JSON_NBYTES)
    data_offset = _LENGTH.size + header_nbytes
    if data_offset > stored.size:
        raise FormatError("the file is cut short: it ends inside its header")
    header = yield Span(_LENGTH.size, header_nbytes)
    records = load_json_object(header, "the header", _as_record)
    metadata = _checked_metadata(records.pop(_METADATA_KEY, None))
    limits.check("the tensor count", len(records), limits.TENSORS)
    names = _names_in_data_order(records, data_offset, stored.size)
    ours, unverifiable = _pop_checksum_record(metadata, names, records)
    chunk_checksums, chunk_nbytes = None, 0
    if ours:
        chunk_checksums = Checksums(ALGORITHMS[ours.checksum], ours.checksums, _ADVICE)
        chunk_nbytes = ours.chunk_nbytes

    chunk = 0
    nbytes_of = cache(tensor_nbytes)  # many tensors have the same dtype and shape
    for name in names:
        dtype, shape, notes = _torch_dtype_and_shape(name, records[name])
        begin, end = records[name].data_offsets
        nbytes = nbytes_of(dtype, shape)
        if nbytes != end - begin:
            raise FormatError(
                f"tensor {name!r} has {end - begin:,} bytes, "
                f"but its shape needs {nbytes:,} as {records[name].dtype}"
            )
        extent = Extent(
            stored.name, data_offset + begin, nbytes, chunk_checksums, chunk_nbytes, chunk
        )
        records[name] = TensorEntry(dtype, shape, nbytes, extent, notes=notes)
        chunk += count_chunks(nbytes, chunk_nbytes) if chunk_nbytes else 0
    if chunk_checksums is not None and chunk != len(chunk_checksums):
        raise FormatError("the header does not have one checksum per chunk")
    move_notes_to_entries(metadata, records)
    has_parts = (not ours or ours.torchao) and torchao.note_parts(metadata, records)
    manifest = Manifest(
        "safetensors", records, metadata, unverifiable=unverifiable, has_torchao_parts=has_parts
    )
    return companions.with_names_from_metadata(manifest)


def _as_record(members: dict[str, Any]) -> Any:
    """Return a JSON object as a `_Record` if it is a valid one, and otherwise unchanged."""
    if not isinstance(members.get("data_offsets"), list):
        return members
    try:
        return msgspec.convert(members, _Record)
    except (msgspec.ValidationError, UnicodeError):
        return members


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError("the header's metadata is not a map of strings")
    return metadata


def _names_in_data_order(records: dict[str, Any], data_offset: int, size: int) -> list[str]:
    """Return the names sorted by offset, after checking that the tensors fill the data exactly."""
    for name, record in records.items():
        if not isinstance(record, _Record):
            raise FormatError(f"tensor {name!r} needs a dtype, a shape and two data_offsets")
    names = sorted(records, key=lambda name: records[name].data_offsets)
    position = 0
    for name in names:
        begin, end = records[name].data_offsets
        if begin != position or not begin <= end <= limits.TENSOR_NBYTES:
            raise FormatError(f"tensor {name!r} overlaps another or leaves a gap")
        position = end
    if data_offset + position > size:
        raise FormatError(
            f"the file is cut short: expected {position:,} bytes of data, "
            f"found {size - data_offset:,}"
        )
    if data_offset + position < size:
        raise trailing_bytes_error(size, data_offset + position)
    return names


def _torch_dtype_and_shape(name: str, record: _Record) -> tuple[str, tuple[int, ...], Notes | None]:
    """Return the dtype and shape that a tensor loads with, and the notes if it loads as bytes."""
    label, shape = record.dtype, record.shape
    if label == "F4":
        if not shape or shape[-1] % 2:
            raise FormatError(f"tensor {name!r} has float4 rows that do not fill whole bytes")
        return _FLOAT4, (*shape[:-1], shape[-1] // 2), None
    if label in _PACKED_BITS:
        nbytes, spare_bits = divmod(tensor_nbytes("uint8", shape) * _PACKED_BITS[label], 8)
        if spare_bits:
            raise FormatError(f"tensor {name!r} has {label} values that do not fill whole bytes")
        return "uint8", (nbytes,), Notes(label, shape)
    if label not in _DTYPES:
        raise FormatError(f"tensor {name!r} has the unsupported dtype {label[:80]!r}")
    return _DTYPES[label], shape, None


def _layout_hash(names: list[str], records: Mapping[str, _Record]) -> str:
    """Hash the names, dtypes and shapes of the tensors that have data. `names` is in data order."""
    layout = xxhash.xxh3_128()
    for name in names:
        record = records[name]
        if record.data_offsets[0] < record.data_offsets[1]:  # empty tensors have no fixed order
            line = f"{name}\0{record.dtype}\0{','.join(map(str, record.shape))}\n"
            layout.update(line.encode(errors="surrogatepass"))
    return layout.hexdigest()


def _pop_checksum_record(
    metadata: dict[str, str], names: list[str], records: Mapping[str, _Record]
) -> tuple[_ChecksumRecord | None, str | None]:
    """Remove the checksum entry from `metadata`, and decode it.

    Returns `(record, None)`, or `(None, reason)` if there are no usable checksums.
    """
    if _CHECKSUMS_KEY not in metadata:
        return None, "it has no checksums"
    try:
        checksum_record = msgspec.json.decode(metadata.pop(_CHECKSUMS_KEY), type=_ChecksumRecord)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        checksum_record = None
    if not checksum_record or checksum_record.checksum not in ALGORITHMS:
        raise FormatError(f"the metadata entry {_CHECKSUMS_KEY!r} is damaged")
    if checksum_record.layout != _layout_hash(names, records):
        return None, "its checksums are for another layout, so some tool has rewritten it"
    checksums.check_chunk_size(checksum_record.chunk_nbytes)
    if checksum_record.added_format:
        metadata.pop("format", None)
    return checksum_record, None


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    """Lay out one file, or shards and their JSON index if the settings have a shard size."""
    entries = flat_entries(structure, "safetensors")
    # Every shard describes all weights, because transformers merges the shards' metadata.
    metadata = torchao.safetensors_metadata(settings.metadata, entries)
    settings = replace(settings, metadata=companions.metadata_with_names(metadata, settings.files))
    if _CHECKSUMS_KEY in settings.metadata:
        raise ValueError(f"the metadata key {_CHECKSUMS_KEY!r} is reserved")
    if _METADATA_KEY in entries:
        raise ValueError(f"the name {_METADATA_KEY!r} is taken in safetensors")
    if not settings.max_shard_nbytes:
        return OutputFiles.single(_SafetensorsEncoder(entries, settings))
    if not entries:
        raise ValueError("a shard index needs at least one tensor")
    files = dict(split_into_shards(entries, settings, ".safetensors"))
    index = shards.encode_index(files)
    encoders = {file: _SafetensorsEncoder(shard, settings) for file, shard in files.items()}
    return OutputFiles(lambda: index, encoders, shards.INDEX_SUFFIX)


class _SafetensorsEncoder(Encoder):
    """The layout of one safetensors file. The header keeps the order of `entries`."""

    head_has_checksums = True

    def __init__(self, entries: Mapping[str, TensorEntry], settings: WriteSettings) -> None:
        notes = {
            name: torchao.without_part(entry.notes)
            for name, entry in entries.items()
            if entry.notes and not _packed_dtype_and_shape(entry)
        }
        metadata = metadata_with_notes(settings.metadata, notes)
        self.algorithm = algorithm = settings.algorithm
        self.chunk_nbytes = checksums.CHUNK_NBYTES
        self.placements: list[Placement] = []
        # The format allows no padding. Writing the widest dtypes first keeps every element aligned.
        names = sorted(entries, key=lambda name: -ITEMSIZE[entries[name].dtype])
        records = {}
        end = chunks = 0
        for name in names:
            entry = entries[name]
            records[name] = _Record(
                *_header_dtype_and_shape(name, entry), (end, end + entry.nbytes)
            )
            if entry.nbytes:
                self.placements.append((b"", entry))
            end += entry.nbytes
            chunks += count_chunks(entry.nbytes, self.chunk_nbytes)
        self._records = {name: records[name] for name in entries}
        # Hugging Face loaders refuse metadata that has no "format".
        self._metadata = {"format": "pt", **metadata}
        layout = _layout_hash(names, records)
        has_parts = any(map(torchao.part_of, entries.values()))
        self._checksum_record = _ChecksumRecord(
            algorithm.name, self.chunk_nbytes, layout, "format" not in metadata, b"", has_parts
        )
        self.size = len(self.head(bytes(chunks * algorithm.digest_nbytes))) + end

    def head(self, digests: bytes) -> bytes:
        self._checksum_record.checksums = digests
        metadata = {
            **self._metadata,
            _CHECKSUMS_KEY: msgspec.json.encode(self._checksum_record).decode(),
        }
        header = msgspec.json.encode({_METADATA_KEY: metadata, **self._records})
        header += b" " * (-len(header) % 8)
        limits.check("the header size", len(header), limits.JSON_NBYTES)
        return _LENGTH.pack(len(header)) + header


def _packed_dtype_and_shape(entry: TensorEntry) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and shape of raw bytes, if a header can say all that their notes do."""
    match entry.notes:
        case Notes(str(label), tuple(shape), None) if label in _PACKED_BITS:
            if math.prod(shape) * _PACKED_BITS[label] == 8 * entry.nbytes:
                return label, shape
    return None


def _header_dtype_and_shape(name: str, entry: TensorEntry) -> tuple[str, tuple[int, ...]]:
    if packed := _packed_dtype_and_shape(entry):
        return packed
    if entry.dtype not in _LABELS:
        raise unsupported_dtype_error(name, entry, "safetensors")
    if entry.dtype != _FLOAT4:
        return _LABELS[entry.dtype], entry.shape
    if not entry.shape:
        raise ValueError(f"{name!r} is packed float4 of rank 0, which safetensors cannot hold")
    return _LABELS[entry.dtype], (*entry.shape[:-1], entry.shape[-1] * 2)
