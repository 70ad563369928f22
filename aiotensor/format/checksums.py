"""Checksums of chunks, and of whole tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import blake3
import xxhash

from aiotensor.core.errors import FormatError
from aiotensor.format import limits

CHUNK_NBYTES = 1 << 20
"""What files are written with. Each file records its own."""


@dataclass(frozen=True)
class Algorithm:
    name: str
    digest_nbytes: int
    digest: Callable[[memoryview], bytes]


XXH3 = Algorithm("xxh3", 16, xxhash.xxh3_128_digest)
BLAKE3 = Algorithm("blake3", 32, lambda data: blake3.blake3(data).digest())
ALGORITHMS = {algorithm.name: algorithm for algorithm in (XXH3, BLAKE3)}


@dataclass(frozen=True)
class Checksums:
    """The digests of a file's chunks, back to back in file order."""

    algorithm: Algorithm
    digests: bytes
    advice: str = ""
    """Added to the message when a chunk does not match."""

    def __len__(self) -> int:
        return len(self.digests) // self.algorithm.digest_nbytes

    def expected(self, chunk: int) -> bytes:
        width = self.algorithm.digest_nbytes
        return self.digests[chunk * width : (chunk + 1) * width]


class RunningChecksum(Protocol):
    def update(self, data: memoryview) -> None: ...

    def mismatch(self) -> str | None:
        """What is wrong, once all bytes have been given."""


class WholeChecksum(Protocol):
    """Covers a whole extent, whose pieces it has to be given in order."""

    def begin(self) -> RunningChecksum: ...


def count_chunks(nbytes: int, chunk_nbytes: int) -> int:
    return -(-nbytes // chunk_nbytes)


def check_chunk_size(chunk_nbytes: int) -> None:
    limits.check("the chunk size", chunk_nbytes, limits.CHUNK_NBYTES)
    if chunk_nbytes <= 0 or chunk_nbytes % 64:  # so that no element straddles two chunks
        raise FormatError(f"the chunk size {chunk_nbytes} is not a positive multiple of 64")
