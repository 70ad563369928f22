"""The sizes of a multipart upload's parts, and the memory that holds a part.

In this package "part" has S3's meaning: the bytes that one request of a multipart upload sends.
"""

import base64
import ctypes
import io
import math
import mmap
import zlib
from dataclasses import dataclass

from aiotensor.core.errors import LimitError
from aiotensor.core.memory import address_of, anonymous_mmap

MIB = 1 << 20
# These three limits are S3's. Only the last part may be smaller than the minimum.
MIN_PART_NBYTES = 5 * MIB
MAX_PART_NBYTES = 5 << 30
MAX_PARTS = 10_000
_DEFAULT_PART_NBYTES = 16 * MIB
# When the object's size is unknown, parts must grow for 5 TiB to fit. Cloudflare R2 requires equal
# parts, so they start to double as late as possible.
_EQUAL_PARTS = 5000
_PARTS_PER_DOUBLING = 450


@dataclass(frozen=True)
class PartSizes:
    """The size of each part of an upload, chosen so that `MAX_PARTS` parts are enough."""

    first_nbytes: int
    grows: bool

    @classmethod
    def plan(cls, size: int | None, buffer_nbytes: int, preferred: int | None) -> "PartSizes":
        """Choose the sizes for an object of `size` bytes, or of unknown size if it is None.

        `preferred` is the `part_nbytes` option. Without it, a part is a quarter of `buffer_nbytes`,
        kept between 5 and 16 MiB.
        """
        nbytes = preferred or max(
            MIN_PART_NBYTES, min(_DEFAULT_PART_NBYTES, buffer_nbytes // 4 // MIB * MIB)
        )
        if size is None:
            return cls(nbytes, grows=True)
        if size > MAX_PARTS * MAX_PART_NBYTES:
            raise LimitError(f"{size:,} bytes do not fit the parts of one S3 upload")
        needed_mib = -(-size // (MAX_PARTS * MIB))  # rounded up
        return cls(max(nbytes, needed_mib * MIB), grows=False)

    def nbytes(self, number: int) -> int:
        """Return the size of a part. Parts are numbered from 1."""
        if number > MAX_PARTS:
            raise LimitError(f"the upload needs more than {MAX_PARTS:,} parts")
        doublings = 0
        if self.grows and number > _EQUAL_PARTS:
            doublings = math.ceil((number - _EQUAL_PARTS) / _PARTS_PER_DOUBLING)
        return min(self.first_nbytes << doublings, MAX_PART_NBYTES)


class PartBuffer:
    """The memory for one part. It keeps the bytes until they are uploaded, to allow retries."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._memory = anonymous_mmap(capacity)

    def reserve(self, nbytes: int) -> memoryview:
        """Extend the part by up to `nbytes`, and return the memory that the caller must fill."""
        offset, self.nbytes = self.nbytes, min(self.nbytes + nbytes, self.capacity)
        return memoryview(self._memory)[offset : self.nbytes]

    def body(self) -> "PartBody":
        return PartBody(memoryview(self._memory)[: self.nbytes])

    def crc32(self) -> str:
        """Return the part's checksum as S3 writes it. Runs in a worker thread."""
        return base64.b64encode(zlib.crc32(self.body().data).to_bytes(4, "big")).decode()

    def free(self) -> None:
        """Return the pages to the operating system, even if views of the buffer still exist."""
        self._memory.madvise(mmap.MADV_DONTNEED)


def copy(source: memoryview, target: memoryview) -> None:
    """Copy between buffers of equal size. Runs in a worker thread.

    The copy releases the GIL. A read-only `source` needs an extra copy first, which does not.
    """
    origin = source.tobytes() if source.readonly else address_of(source)
    ctypes.memmove(address_of(target), origin, len(target))


class PartBody(io.RawIOBase):
    """Carries a part through botocore, which accepts a file but no memoryview.

    botocore only measures and rewinds the file. `S3Api` then sends `data`.
    """

    def __init__(self, data: memoryview) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return 0
