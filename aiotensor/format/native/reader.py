"""Reading a native file.

Every byte of a file is checked: the header and trailer against fixed values and the file's size,
the index against its hash, the data against the chunk checksums, and padding against zero. This
module checks what it reads. The pipeline checks the data and its padding when it loads them.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import blake3
import msgspec

from aiotensor.core.errors import FormatError, IntegrityError, LimitError
from aiotensor.format import checksums, companions, dtypes, limits, torchao, tree
from aiotensor.format.checksums import ALGORITHMS, BLAKE3, Checksums, count_chunks
from aiotensor.format.composite import FEATURES
from aiotensor.format.manifest import (
    TAG_NBYTES,
    Cipher,
    Extent,
    Manifest,
    Skipped,
    TensorEntry,
    tensor_nbytes,
)
from aiotensor.format.native import coded, layout, nodes, sharded
from aiotensor.format.native.layout import HEADER, MAGIC, TRAILER, VERSION, Index
from aiotensor.format.parsing import HEAD_NBYTES, ObjectInfo, Parser, ParseSteps, Span, Unlock

T = TypeVar("T")

_KNOWN_FEATURES = {
    *(layout.SHARDS_FEATURE, layout.COMPRESSION_FEATURE, layout.DELTA_FEATURE),
    *(companions.FEATURE, torchao.FEATURE, *FEATURES.values()),
}


@dataclass(frozen=True)
class Envelope:
    """A file's index, checked against its hash and decrypted, but not yet decoded."""

    index_offset: int
    stored_index: memoryview
    """The index as it is in the file, which may be encrypted."""
    plain_index: bytes | memoryview = field(repr=False)
    """The plaintext of the index."""
    key: bytes | None = field(repr=False)
    """The file key, or None if the file is not encrypted."""


def looks_like(head: bytes) -> bool:
    return head.startswith(MAGIC)


def open_envelope(stored: ObjectInfo) -> ParseSteps[Envelope]:
    """Read the trailer and the index. If the file is encrypted, ask for its key and decrypt."""
    if stored.size < HEADER.size + TRAILER.size:
        raise FormatError("the file is cut short: it has no room for a trailer")
    _, version = HEADER.unpack_from(stored.head)
    if version != VERSION:
        raise FormatError(f"format version {version} is unknown; this release reads {VERSION}")

    # Read more than the trailer, so that one request is enough for most indexes.
    tail_offset = max(0, stored.size - HEAD_NBYTES)
    tail = yield Span(tail_offset, stored.size - tail_offset)
    index_offset, index_nbytes, keys_nbytes, expected_hash, magic = TRAILER.unpack(
        tail[-TRAILER.size :]
    )
    if magic != MAGIC:
        _refuse_trailing_bytes(tail, tail_offset)
        raise FormatError("the file is cut short or damaged: it does not end in a trailer")
    limits.check("the index size", index_nbytes, limits.INDEX_NBYTES)
    limits.check("the key block's size", keys_nbytes, limits.KEY_BLOCK_NBYTES)
    if index_offset + index_nbytes + keys_nbytes + TRAILER.size != stored.size:
        _refuse_trailing_bytes(tail, tail_offset)
        raise FormatError(f"the trailer does not add up to the file's {stored.size:,} bytes")
    if index_offset < tail_offset:
        tail = (yield Span(index_offset, tail_offset - index_offset)) + tail
        tail_offset = index_offset
    index_and_keys = memoryview(tail)[index_offset - tail_offset : -TRAILER.size]
    if blake3.blake3(index_and_keys).digest() != expected_hash:
        raise IntegrityError("the index is damaged: it does not match its hash")
    index, key_block = index_and_keys[:index_nbytes], bytes(index_and_keys[index_nbytes:])
    if not key_block:
        return Envelope(index_offset, index, index, None)

    from aiotensor.format.native import encryption  # importing cryptography is slow

    key = yield Unlock(encryption.key_slots(key_block))
    encryption.check_key_block(key_block, key)
    plaintext = encryption.decrypt_index(key, index, stored.head[: HEADER.size])
    return Envelope(index_offset, index, plaintext, key)


def _refuse_trailing_bytes(tail: bytes, tail_offset: int) -> None:
    """Raise `FormatError` with the remedy, if `tail` has the file's trailer and then more bytes."""
    end = len(tail)
    while (end := tail.rfind(MAGIC, 0, end - 1) + len(MAGIC)) >= TRAILER.size:
        size = sum(TRAILER.unpack_from(tail, end - TRAILER.size)[:3]) + TRAILER.size
        if size == tail_offset + end:
            raise FormatError(
                f"the file has {len(tail) - end:,} bytes after its trailer; to load it, truncate "
                f"a copy to {size} bytes"
            )


def parse(stored: ObjectInfo) -> Parser:
    envelope = yield from open_envelope(stored)
    packed, digest, signer = unwrap_index(envelope.plain_index)
    index = _decode_index(packed)
    if signer and index.checksum != BLAKE3.name:
        raise FormatError("the file is signed, but its checksums would not reveal a forgery")
    entries = (_coded_entries if index.is_coded else _tensor_entries)(index, stored, envelope)
    files = {file.name: entries[n] for n, file in enumerate(index.files, len(index.tensors))}
    del entries[len(index.tensors) :]
    shards = (yield from sharded.assemble(index, entries)) if index.shards else {}
    structure, unused = nodes.decode(index.tree, entries, index.requires)
    skipped = []
    if unused:
        what = f"{unused:,} tensors that the index lists outside its tree"
        skipped.append(Skipped(what, "they have no names, so the file's writer is at fault"))
    tree.check_names(structure)
    return Manifest(
        "aiot",
        structure,
        index.metadata,
        digest,
        is_encrypted=envelope.key is not None,
        is_tamper_proof=index.checksum == BLAKE3.name,
        shards=shards,
        skipped=skipped,
        has_torchao_parts=torchao.FEATURE in index.requires,
        files=files,
        stored_entries=[*entries, *files.values()],
        bases=index.bases,
        file_key=envelope.key,
        signer=signer,
    )


def unwrap_index(plain_index: bytes | memoryview) -> tuple[bytes | memoryview, str, str | None]:
    """Check the signature, if there is one. Returns the index, its digest and the signer."""
    if _unpack(plain_index, layout.Features).requires != [layout.SIGNATURE_FEATURE]:
        return plain_index, layout.digest_of(plain_index), None
    from aiotensor.format.native import signature  # importing cryptography is slow

    wrapper = _unpack(plain_index, layout.SignedIndex)
    digest = layout.digest_of(wrapper.index)
    return wrapper.index, digest, signature.check(wrapper, digest)


def _decode_index(packed: bytes | memoryview) -> Index:
    # Check the features first, because an unknown one may have changed the rest of the index.
    for feature in _unpack(packed, layout.Features).requires:
        if feature not in _KNOWN_FEATURES:
            raise FormatError(f"the file requires {feature[:80]!r}, which this release lacks")
    index = _unpack(packed, Index)
    limits.check("the tensor count", len(index.tensors), limits.TENSORS)
    checksums.check_chunk_size(index.chunk_nbytes)
    if index.checksum not in ALGORITHMS:
        raise FormatError(f"unknown checksum {index.checksum[:80]!r}")
    _check_files(index)
    coded.check_bases(index)
    return index


def _check_files(index: Index) -> None:
    if index.files and companions.FEATURE not in index.requires:
        raise FormatError("the index has companion files, but does not require them")
    companions.check_names([file.name for file in index.files])
    if any(file.nbytes < 0 or (file.nbytes and file.offset is None) for file in index.files):
        raise FormatError("the index has a companion file without data")
    companions.check_total(sum(file.nbytes for file in index.files))


def _unpack(packed: bytes | memoryview, schema: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(packed, type=schema)
    except RecursionError:
        raise LimitError(f"the nesting depth is over the limit of {limits.NESTING}") from None
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the index is malformed: {str(error)[:200]!r}") from None


def _chunk_cipher(index: Index, key: bytes | None, chunk_count: int) -> Cipher | None:
    """Check the number of tags, and return the cipher, or None if the file is not encrypted."""
    if len(index.tags) != (chunk_count * TAG_NBYTES if key else 0):
        raise FormatError("the index does not have one tag per encrypted chunk")
    if key is None:
        return None
    from aiotensor.format.native import encryption

    return encryption.ChunkCipher(key, index.tags)


def _records(index: Index) -> list[layout.FullTensorRecord]:
    """Return the records of the tensors, and then one for each companion file."""
    for record in index.tensors:
        if record.kind in ("ndarray", "npscalar") and record.dtype not in dtypes.NUMPY:
            raise FormatError(f"NumPy has no dtype {record.dtype}")
        if record.extra and record.extra.tiles and not index.shards:
            raise FormatError("the index has tiles, but no shards")
    files = [layout.FullTensorRecord("uint8", (f.nbytes,), f.offset, "tensor") for f in index.files]
    return index.tensors + files


def _coded_entries(index: Index, stored: ObjectInfo, envelope: Envelope) -> list[TensorEntry]:
    """Like `_tensor_entries`, for a file that is compressed or is a delta."""
    chunk_checksums = Checksums(ALGORITHMS[index.checksum], index.checksums)
    cipher = _chunk_cipher(index, envelope.key, len(chunk_checksums))
    records = _records(index)
    if any(record.offset for record in records):
        raise FormatError(
            "the index gives an offset, but the file's chunks have sizes of their own"
        )
    totals = [tensor_nbytes(record.dtype, record.shape) for record in records]
    sizes = [(r.dtype, 0 if r.offset is None else n) for r, n in zip(records, totals, strict=True)]
    extents = coded.extents(
        index, sizes, stored.name, chunk_checksums, cipher, envelope.index_offset
    )
    return [
        TensorEntry(
            r.dtype,
            r.shape,
            n,
            extent,
            r.kind,
            n > extent.nbytes,
            (),
            r.extra.notes if r.extra else None,
        )
        for r, n, extent in zip(records, totals, extents, strict=True)
    ]


def _tensor_entries(index: Index, stored: ObjectInfo, envelope: Envelope) -> list[TensorEntry]:
    """Return an entry for each tensor and then for each file. They must account for all data.

    The records are visited from last to first, because a tensor's padding ends where the next
    tensor starts.
    """
    chunk_checksums = Checksums(ALGORITHMS[index.checksum], index.checksums)
    cipher = _chunk_cipher(index, envelope.key, len(chunk_checksums))
    max_padding = 0 if cipher else layout.PAGE_NBYTES - 1
    entries = []
    nbytes_of = cache(tensor_nbytes)  # many tensors have the same dtype and shape
    next_offset, chunk = envelope.index_offset, len(chunk_checksums)
    for record in reversed(_records(index)):
        nbytes = nbytes_of(record.dtype, record.shape)
        if record.offset is None or not nbytes:
            extent = Extent(stored.name, next_offset, 0, chunk_checksums)
        else:
            padding = next_offset - record.offset - nbytes
            if not 0 <= padding <= max_padding:
                # An encrypted index has been authenticated, so the fault is in the data: bytes
                # were removed or inserted.
                error = IntegrityError if cipher else FormatError
                raise error("the index has tensors that overlap or leave a gap")
            next_offset = record.offset
            chunk -= count_chunks(nbytes, index.chunk_nbytes)
            extent = Extent(
                stored.name,
                next_offset,
                nbytes,
                chunk_checksums,
                index.chunk_nbytes,
                chunk,
                padding,
                cipher,
            )
        is_meta = nbytes > 0 and record.offset is None
        notes = record.extra.notes if record.extra else None
        entries.append(
            TensorEntry(record.dtype, record.shape, nbytes, extent, record.kind, is_meta, (), notes)
        )
    if not HEADER.size <= next_offset <= max(HEADER.size, max_padding + 1):
        raise FormatError("the data does not start after the header")
    if chunk or len(index.checksums) % chunk_checksums.algorithm.digest_nbytes:
        raise FormatError("the index does not have one checksum per chunk")
    if any(stored.head[HEADER.size : next_offset]):
        raise IntegrityError("the padding after the header is damaged")
    return entries[::-1]
