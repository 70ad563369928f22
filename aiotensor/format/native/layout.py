"""The constants and records of a native file, shared by its reader and its writer.

The records are stored as MessagePack, so their fields' names and order are part of the format.
"""

import struct
from typing import Any

import blake3
import msgspec

from aiotensor.format.manifest import BaseFile, Kind, Notes

MAGIC = b"\x89AIOT\r\n\x1a"
VERSION = 1
HEADER = struct.Struct("<8sQ")  # magic, version
TRAILER = struct.Struct("<QQQ32s8s")  # index offset, index size, key block size, hash, magic
PAGE_NBYTES = 4096
"""The alignment of large tensors. Padding between tensors is always shorter than this."""
SHARDS_FEATURE = "shards"
COMPRESSION_FEATURE = "compression"
DELTA_FEATURE = "delta"
SIGNATURE_FEATURE = "signature"


class TileRecord(msgspec.Struct, array_like=True, gc=False):
    """A part of a tensor: the tensor `name` of shard number `shard`, placed at `corner`."""

    shard: int
    name: str
    corner: tuple[int, ...]


class RecordExtra(msgspec.Struct, omit_defaults=True, gc=False):
    """The optional fifth element of a tensor's record."""

    tiles: tuple[TileRecord, ...] = ()
    notes: Notes | None = None


class TensorRecord(msgspec.Struct, array_like=True, gc=False):
    """A tensor in the index. The writer uses this short form if there is no `RecordExtra`."""

    dtype: str
    shape: tuple[int, ...]
    offset: int | None
    """Where the data starts, or None if this file holds no data for the tensor."""
    kind: Kind


class FullTensorRecord(TensorRecord):
    """A tensor's record with its optional fifth element. The reader always uses this form."""

    extra: RecordExtra | None = None


class ShardRecord(msgspec.Struct, array_like=True):
    """A shard's file name, the digest it must have, and the raw key that opens it, if any."""

    name: str
    digest: str
    key: bytes | None

    def __repr__(self) -> str:
        return f"ShardRecord({self.name!r})"  # leaves out the key, which is secret


class FileRecord(msgspec.Struct, array_like=True):
    """A companion file. Its data is stored like that of a tensor of bytes, after all tensors."""

    name: str
    nbytes: int
    offset: int | None


class Features(msgspec.Struct, omit_defaults=True):
    """The member of the index that is decoded first: the features that a reader must know."""

    requires: list[str]


class Index(Features):
    """The index of a file. docs/aiot-format.md describes each member."""

    metadata: dict[str, str]
    checksum: str
    chunk_nbytes: int
    checksums: bytes
    tensors: list[FullTensorRecord]
    tree: Any
    tags: bytes = b""
    shards: tuple[ShardRecord, ...] = ()
    files: tuple[FileRecord, ...] = ()
    encodings: bytes = b""
    sizes: tuple[int, ...] = ()
    bases: tuple[BaseFile, ...] = ()
    origins: tuple[int | None, ...] = ()

    @property
    def is_coded(self) -> bool:
        return COMPRESSION_FEATURE in self.requires or DELTA_FEATURE in self.requires


class SignedIndex(Features):
    """What a signed file stores in the place of its index."""

    index: bytes
    public_key: bytes
    signature: bytes


def digest_of(plaintext_index: bytes | memoryview) -> str:
    """Return a file's digest, which is the hash of its unencrypted index."""
    return f"blake3:{blake3.blake3(plaintext_index).hexdigest()}"


def ending(index_offset: int, stored_index: bytes | memoryview, key_block: bytes) -> bytes:
    """Return the bytes that follow the index: the key block and the trailer."""
    index_hash = blake3.blake3(stored_index).update(key_block).digest()
    return key_block + TRAILER.pack(
        index_offset, len(stored_index), len(key_block), index_hash, MAGIC
    )
