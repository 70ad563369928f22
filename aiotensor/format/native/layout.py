"""The records of a native file, shared by its reader and its writer."""

import struct
from typing import Any

import blake3
import msgspec

from aiotensor.format.manifest import Kind, Notes

MAGIC = b"\x89AIOT\r\n\x1a"
VERSION = 1
HEADER = struct.Struct("<8sQ")  # magic, version
TRAILER = struct.Struct("<QQQ32s8s")  # index offset, index size, key block size, hash, magic
PAGE_NBYTES = 4096
SHARDS_FEATURE = "shards"


class TileRecord(msgspec.Struct, array_like=True, gc=False):
    shard: int
    name: str
    corner: tuple[int, ...]


class Extra(msgspec.Struct, omit_defaults=True, gc=False):
    tiles: tuple[TileRecord, ...] = ()
    notes: Notes | None = None


class Record(msgspec.Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    offset: int | None
    kind: Kind


class FullRecord(Record):
    extra: Extra | None = None


class ShardRecord(msgspec.Struct, array_like=True):
    name: str
    digest: str
    key: bytes | None

    def __repr__(self) -> str:
        return f"ShardRecord({self.name!r})"


class Features(msgspec.Struct, omit_defaults=True):
    requires: list[str]


class Index(Features):
    metadata: dict[str, str]
    checksum: str
    chunk_nbytes: int
    checksums: bytes
    tensors: list[FullRecord]
    tree: Any
    tags: bytes = b""
    shards: tuple[ShardRecord, ...] = ()


def digest_of(plain_index: bytes | memoryview) -> str:
    return f"blake3:{blake3.blake3(plain_index).hexdigest()}"


def ending(index_offset: int, stored_index: bytes | memoryview, key_block: bytes) -> bytes:
    """All that follows the index."""
    both = blake3.blake3(stored_index).update(key_block).digest()
    return key_block + TRAILER.pack(index_offset, len(stored_index), len(key_block), both, MAGIC)
