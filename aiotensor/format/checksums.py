"""Checksums of chunks, and of whole extents.

Files that aiotensor writes as `.aiot` or safetensors have a checksum for each chunk, so a slice can
be verified without the rest of its tensor. PyTorch and tensorizer files have checksums only of a
whole storage or tensor.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import blake3
import xxhash
from zlib_ng import zlib_ng  # its CRC-32 is twenty times as fast as zlib's

from aiotensor.core.errors import FormatError
from aiotensor.format import limits

CHUNK_NBYTES = 1 << 20
"""The chunk size for writing. A reader uses the size that the file records."""


@dataclass(frozen=True)
class Algorithm:
    """A hash function for chunks. Its `name` is stored in files."""

    name: str
    digest_nbytes: int
    digest: Callable[[memoryview], bytes]


XXH3 = Algorithm("xxh3", 16, xxhash.xxh3_128_digest)
BLAKE3 = Algorithm("blake3", 32, lambda data: blake3.blake3(data).digest())
ALGORITHMS = {algorithm.name: algorithm for algorithm in (XXH3, BLAKE3)}


@dataclass(frozen=True)
class Checksums:
    """The digests of all chunks of a file, concatenated in file order."""

    algorithm: Algorithm
    digests: bytes
    advice: str = ""
    """Text that is added to the error message when a chunk does not match."""

    def __len__(self) -> int:
        return len(self.digests) // self.algorithm.digest_nbytes

    def expected(self, chunk: int) -> bytes:
        """Return the stored digest of a chunk. Chunks are numbered through the whole file."""
        width = self.algorithm.digest_nbytes
        return self.digests[chunk * width : (chunk + 1) * width]


class RunningChecksum(Protocol):
    """The computation of one `WholeChecksum`. It must be fed the extent's bytes in order."""

    def update(self, data: memoryview) -> None: ...

    def mismatch(self) -> str | None:
        """After the last `update`, return a description of the mismatch, or None if all is well."""


class WholeChecksum(Protocol):
    """A checksum that covers a whole extent, so verifying any part requires reading all of it."""

    def begin(self) -> RunningChecksum:
        """Start a new computation."""


@dataclass(frozen=True)
class ExpectedHashes:
    """A `WholeChecksum` that consists of a stored CRC-32, a stored SHA-256, or both."""

    crc32: int | None = None
    sha256: bytes | None = None
    prefix: bytes = b""
    """Bytes that are hashed before the data."""
    advice: str = ""
    """Text that is appended to the description of a mismatch."""

    def begin(self) -> "RunningHashes":
        return RunningHashes(self)


class RunningHashes:
    """The `RunningChecksum` of an `ExpectedHashes`."""

    def __init__(self, expected: ExpectedHashes) -> None:
        self._expected = expected
        self._crc32 = zlib_ng.crc32(expected.prefix)
        self._sha256 = hashlib.sha256(expected.prefix)

    def update(self, data: bytes | memoryview) -> None:
        if self._expected.crc32 is not None:
            self._crc32 = zlib_ng.crc32(data, self._crc32)
        if self._expected.sha256 is not None:
            self._sha256.update(data)

    def mismatch(self) -> str | None:
        expected = self._expected
        if expected.crc32 not in (None, self._crc32):
            return (
                f"its CRC-32 is {self._crc32:08x}, expected {expected.crc32:08x}{expected.advice}"
            )
        if expected.sha256 not in (None, self._sha256.digest()):
            return f"its SHA-256 is not the one stored{expected.advice}"
        return None


def count_chunks(nbytes: int, chunk_nbytes: int) -> int:
    """Return the number of chunks in `nbytes`, including a shorter last one."""
    return -(-nbytes // chunk_nbytes)


def check_chunk_size(chunk_nbytes: int) -> None:
    """Raise if a file declares a chunk size that is not allowed."""
    limits.check("the chunk size", chunk_nbytes, limits.CHUNK_NBYTES)
    if chunk_nbytes <= 0 or chunk_nbytes % 64:  # so that no element straddles two chunks
        raise FormatError(f"the chunk size {chunk_nbytes} is not a positive multiple of 64")
