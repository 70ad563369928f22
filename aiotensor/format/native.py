"""The `.aiot` format, as docs/aiot-format.md specifies it.

Every byte of a file is checked: the header and trailer against fixed values and the file's
size, the index against its hash, data against chunk checksums, and padding against zero.
"""

import struct
from collections.abc import Mapping
from typing import Any, TypeVar

import blake3
import msgspec

from aiotensor._errors import FormatError, IntegrityError, LimitError
from aiotensor.format import checksums, dtypes, limits, native_tree, tree
from aiotensor.format.checksums import ALGORITHMS, Algorithm, Checksums, count_chunks
from aiotensor.format.manifest import (
    HEAD_NBYTES,
    Extent,
    Kind,
    Manifest,
    Parser,
    Span,
    Stored,
    TensorEntry,
    Tree,
    tensor_nbytes,
)

T = TypeVar("T")

MAGIC = b"\x89AIOT\r\n\x1a"
VERSION = 1
_HEADER = struct.Struct("<8sQ")  # magic, version
_TRAILER = struct.Struct("<QQQ32s8s")  # index offset, index size, key block size, hash, magic
_PAGE = 4096
_PAGE_ALIGNED_FROM = 256 << 10


class _Record(msgspec.Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    offset: int | None
    kind: Kind


class _Features(msgspec.Struct):
    requires: list[str]


class _Index(_Features):
    metadata: dict[str, str]
    checksum: str
    chunk_nbytes: int
    checksums: bytes
    tensors: list[_Record]
    tree: Any


def parse(stored: Stored) -> Parser:
    if stored.size < _HEADER.size + _TRAILER.size:
        raise FormatError("the file is cut short: it has no room for a trailer")
    _, version = _HEADER.unpack_from(stored.head)
    if version != VERSION:
        raise FormatError(f"format version {version} is unknown; this release reads {VERSION}")

    # Most indexes come along with the trailer.
    tail_offset = max(0, stored.size - HEAD_NBYTES)
    tail = yield Span(tail_offset, stored.size - tail_offset)
    index_offset, index_nbytes, keys_nbytes, index_hash, magic = _TRAILER.unpack(
        tail[-_TRAILER.size :]
    )
    if magic != MAGIC:
        raise FormatError("the file is cut short or damaged: it does not end in a trailer")
    limits.check("the index size", index_nbytes + keys_nbytes, limits.INDEX_NBYTES)
    if index_offset + index_nbytes + keys_nbytes + _TRAILER.size != stored.size:
        raise FormatError(f"the trailer does not add up to the file's {stored.size:,} bytes")
    if index_offset < tail_offset:
        tail = (yield Span(index_offset, tail_offset - index_offset)) + tail
        tail_offset = index_offset
    packed = memoryview(tail)[index_offset - tail_offset : -_TRAILER.size]
    if blake3.blake3(packed).digest() != index_hash:
        raise IntegrityError("the index is damaged: it does not match its hash")
    if keys_nbytes:
        raise FormatError("the file is encrypted, which this release cannot read")

    index = _decode_index(packed)
    structure = native_tree.decode(index.tree, _entries(index, stored, index_offset))
    tree.check_names(structure)
    return Manifest("aiot", structure, index.metadata, f"blake3:{index_hash.hex()}")


def _decode_index(packed: memoryview) -> _Index:
    # Features come first, as an unknown one may have changed the rest.
    if required := _unpack(packed, _Features).requires:
        raise FormatError(f"the file requires {required[0][:80]!r}, which this release lacks")
    index = _unpack(packed, _Index)
    limits.check("the tensor count", len(index.tensors), limits.TENSORS)
    checksums.check_chunk_size(index.chunk_nbytes)
    if index.checksum not in ALGORITHMS:
        raise FormatError(f"unknown checksum {index.checksum[:80]!r}")
    return index


def _unpack(packed: memoryview, schema: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(packed, type=schema)
    except RecursionError:
        raise LimitError(f"the nesting depth is over the limit of {limits.NESTING}") from None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the index is malformed: {str(error)[:200]!r}") from None


def _entries(index: _Index, stored: Stored, data_end: int) -> list[TensorEntry]:
    """Check that the records tile the data. Backwards, as padding runs to the next tensor."""
    sums = Checksums(ALGORITHMS[index.checksum], index.checksums)
    entries = []
    following, chunk = data_end, len(sums)
    for record in reversed(index.tensors):
        nbytes = tensor_nbytes(record.dtype, record.shape)
        if record.kind != "tensor" and record.dtype not in dtypes.NUMPY:
            raise FormatError(f"NumPy has no dtype {record.dtype}")
        if record.offset is None or not nbytes:
            extent = Extent(stored.name, following, 0, sums)
        else:
            padding = following - record.offset - nbytes
            if not 0 <= padding < _PAGE:
                raise FormatError("the index has tensors that overlap or leave a gap")
            following = record.offset
            chunk -= count_chunks(nbytes, index.chunk_nbytes)
            extent = Extent(
                stored.name, following, nbytes, sums, index.chunk_nbytes, chunk, padding
            )
        is_meta = nbytes > 0 and record.offset is None
        entries.append(
            TensorEntry(record.dtype, record.shape, nbytes, extent, record.kind, is_meta)
        )
    if not _HEADER.size <= following <= _PAGE:
        raise FormatError("the data does not start after the header")
    if chunk or len(index.checksums) % sums.algorithm.digest_nbytes:
        raise FormatError("the index does not have one checksum per chunk")
    if any(stored.head[_HEADER.size : following]):
        raise IntegrityError("the padding after the header is damaged")
    return entries[::-1]


class Encoder:
    head_has_checksums = False

    def __init__(self, structure: Tree, metadata: Mapping[str, str], algorithm: Algorithm) -> None:
        self.chunk_nbytes = checksums.CHUNK_NBYTES
        self.placements: list[tuple[int, TensorEntry]] = []
        self._end = _HEADER.size
        self._chunks = 0
        self._numbers: dict[TensorEntry, int] = {}
        # Sorted, so that equal metadata gives equal bytes.
        self._index = _Index(
            [], dict(sorted(metadata.items())), algorithm.name, self.chunk_nbytes, b"", [], None
        )
        for _, leaf in tree.leaves(structure):
            if isinstance(leaf, TensorEntry) and leaf not in self._numbers:
                self._place(leaf)
        self._index.tree = native_tree.encode(structure, self._numbers)
        index_nbytes = len(self._pack_index(bytes(self._chunks * algorithm.digest_nbytes)))
        self.size = self._end + index_nbytes + _TRAILER.size

    def _place(self, entry: TensorEntry) -> None:
        offset = None
        if entry.stored_nbytes:
            alignment = _PAGE if entry.nbytes >= _PAGE_ALIGNED_FROM else 64
            offset = self._end + -self._end % alignment
            self.placements.append((offset - _HEADER.size, entry))
            self._end = offset + entry.nbytes
            self._chunks += count_chunks(entry.nbytes, self.chunk_nbytes)
        self._numbers[entry] = len(self._numbers)
        self._index.tensors.append(_Record(entry.dtype, entry.shape, offset, entry.kind))

    def _pack_index(self, digests: bytes) -> bytes:
        self._index.checksums = digests
        packed = msgspec.msgpack.encode(self._index)
        limits.check("the tensor count", len(self._numbers), limits.TENSORS)
        limits.check("the index size", len(packed), limits.INDEX_NBYTES)
        return packed

    def head(self, digests: bytes) -> bytes:
        return _HEADER.pack(MAGIC, VERSION)

    def tail(self, digests: bytes) -> tuple[bytes, str | None]:
        index = self._pack_index(digests)
        index_hash = blake3.blake3(index).digest()
        trailer = _TRAILER.pack(self._end, len(index), 0, index_hash, MAGIC)
        return index + trailer, f"blake3:{index_hash.hex()}"
