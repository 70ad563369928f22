"""Reading a native file.

Every byte is checked: the header and trailer against fixed values and the file's size, the index
against its hash, data against chunk checksums, and padding against zero.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import blake3
import msgspec

from aiotensor.core.errors import FormatError, IntegrityError, LimitError
from aiotensor.format import checksums, dtypes, limits, tree
from aiotensor.format.checksums import ALGORITHMS, BLAKE3, Checksums, count_chunks
from aiotensor.format.manifest import (
    TAG_NBYTES,
    Cipher,
    Extent,
    Manifest,
    TensorEntry,
    tensor_nbytes,
)
from aiotensor.format.native import layout, nodes, sharded
from aiotensor.format.native.layout import HEADER, MAGIC, TRAILER, VERSION, Index
from aiotensor.format.parsing import HEAD_NBYTES, ObjectInfo, Parser, ParseSteps, Span, Unlock

T = TypeVar("T")


@dataclass(frozen=True)
class Envelope:
    """The end of a file."""

    index_offset: int
    stored_index: memoryview
    plain_index: bytes | memoryview = field(repr=False)
    key: bytes | None = field(repr=False)


def looks_like(head: bytes) -> bool:
    return head.startswith(MAGIC)


def open_envelope(stored: ObjectInfo) -> ParseSteps[Envelope]:
    if stored.size < HEADER.size + TRAILER.size:
        raise FormatError("the file is cut short: it has no room for a trailer")
    _, version = HEADER.unpack_from(stored.head)
    if version != VERSION:
        raise FormatError(f"format version {version} is unknown; this release reads {VERSION}")

    # Most indexes come along with the trailer.
    tail_offset = max(0, stored.size - HEAD_NBYTES)
    tail = yield Span(tail_offset, stored.size - tail_offset)
    index_offset, index_nbytes, keys_nbytes, both_hash, magic = TRAILER.unpack(
        tail[-TRAILER.size :]
    )
    if magic != MAGIC:
        raise FormatError("the file is cut short or damaged: it does not end in a trailer")
    limits.check("the index size", index_nbytes, limits.INDEX_NBYTES)
    limits.check("the key block's size", keys_nbytes, limits.KEY_BLOCK_NBYTES)
    if index_offset + index_nbytes + keys_nbytes + TRAILER.size != stored.size:
        raise FormatError(f"the trailer does not add up to the file's {stored.size:,} bytes")
    if index_offset < tail_offset:
        tail = (yield Span(index_offset, tail_offset - index_offset)) + tail
        tail_offset = index_offset
    both = memoryview(tail)[index_offset - tail_offset : -TRAILER.size]
    if blake3.blake3(both).digest() != both_hash:
        raise IntegrityError("the index is damaged: it does not match its hash")
    index, key_block = both[:index_nbytes], bytes(both[index_nbytes:])
    if not key_block:
        return Envelope(index_offset, index, index, None)

    from aiotensor.format.native import encryption  # a slow import, that plain files do without

    key = yield Unlock(encryption.key_slots(key_block))
    encryption.check_key_block(key_block, key)
    plain = encryption.decrypt_index(key, index, stored.head[: HEADER.size])
    return Envelope(index_offset, index, plain, key)


def parse(stored: ObjectInfo) -> Parser:
    envelope = yield from open_envelope(stored)
    index = _decode_index(envelope.plain_index)
    entries = _entries(index, stored, envelope)
    is_tamper_proof = index.checksum == BLAKE3.name
    if index.shards:
        is_tamper_proof &= yield from sharded.assemble(index, entries)
    structure = nodes.decode(index.tree, entries)
    tree.check_names(structure)
    return Manifest(
        "aiot",
        structure,
        index.metadata,
        layout.digest_of(envelope.plain_index),
        is_encrypted=envelope.key is not None,
        is_tamper_proof=is_tamper_proof,
    )


def _decode_index(packed: bytes | memoryview) -> Index:
    # Features come first, as an unknown one may have changed the rest.
    for feature in _unpack(packed, layout.Features).requires:
        if feature != layout.SHARDS_FEATURE:
            raise FormatError(f"the file requires {feature[:80]!r}, which this release lacks")
    index = _unpack(packed, Index)
    limits.check("the tensor count", len(index.tensors), limits.TENSORS)
    checksums.check_chunk_size(index.chunk_nbytes)
    if index.checksum not in ALGORITHMS:
        raise FormatError(f"unknown checksum {index.checksum[:80]!r}")
    return index


def _unpack(packed: bytes | memoryview, schema: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(packed, type=schema)
    except RecursionError:
        raise LimitError(f"the nesting depth is over the limit of {limits.NESTING}") from None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the index is malformed: {str(error)[:200]!r}") from None


def _cipher(index: Index, key: bytes | None, chunks: int) -> Cipher | None:
    if len(index.tags) != (chunks * TAG_NBYTES if key else 0):
        raise FormatError("the index does not have one tag per encrypted chunk")
    if key is None:
        return None
    from aiotensor.format.native import encryption

    return encryption.ChunkCipher(key, index.tags)


def _entries(index: Index, stored: ObjectInfo, envelope: Envelope) -> list[TensorEntry]:
    """Check that the records tile the data. Backwards, as padding runs to the next tensor."""
    sums = Checksums(ALGORITHMS[index.checksum], index.checksums)
    cipher = _cipher(index, envelope.key, len(sums))
    most_padding = 0 if cipher else layout.PAGE_NBYTES - 1
    entries, nbytes_of = [], cache(tensor_nbytes)  # shapes repeat
    following, chunk = envelope.index_offset, len(sums)
    for record in reversed(index.tensors):
        nbytes = nbytes_of(record.dtype, record.shape)
        if record.kind != "tensor" and record.dtype not in dtypes.NUMPY:
            raise FormatError(f"NumPy has no dtype {record.dtype}")
        if record.extra and record.extra.tiles and not index.shards:
            raise FormatError("the index has tiles, but no shards")
        if record.offset is None or not nbytes:
            extent = Extent(stored.name, following, 0, sums)
        else:
            padding = following - record.offset - nbytes
            if not 0 <= padding <= most_padding:
                # An encrypted index is authentic, so it is the data that was cut or added to.
                error = IntegrityError if cipher else FormatError
                raise error("the index has tensors that overlap or leave a gap")
            following = record.offset
            chunk -= count_chunks(nbytes, index.chunk_nbytes)
            extent = Extent(
                stored.name, following, nbytes, sums, index.chunk_nbytes, chunk, padding, cipher
            )
        is_meta = nbytes > 0 and record.offset is None
        notes = record.extra.notes if record.extra else None
        entries.append(
            TensorEntry(record.dtype, record.shape, nbytes, extent, record.kind, is_meta, (), notes)
        )
    if not HEADER.size <= following <= max(HEADER.size, most_padding + 1):
        raise FormatError("the data does not start after the header")
    if chunk or len(index.checksums) % sums.algorithm.digest_nbytes:
        raise FormatError("the index does not have one checksum per chunk")
    if any(stored.head[HEADER.size : following]):
        raise IntegrityError("the padding after the header is damaged")
    return entries[::-1]
