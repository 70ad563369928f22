"""How an upload is cut into parts, and the memory that holds one."""

import ctypes
import io
import mmap
from dataclasses import dataclass

from aiotensor.core.errors import LimitError
from aiotensor.core.memory import address_of, anonymous_mmap

MIB = 1 << 20
SMALLEST_NBYTES = 5 * MIB
LARGEST_NBYTES = 5 << 30
MAX_PARTS = 10_000
_USUAL_NBYTES = 16 * MIB
_EQUAL_PARTS = 5000  # R2 wants all parts equal, so growing is put off as long as it can be
_PARTS_PER_DOUBLING = 450


@dataclass(frozen=True)
class PartSizes:
    first_nbytes: int
    grows: bool

    @classmethod
    def plan(cls, size: int | None, buffer_nbytes: int, preferred: int | None) -> "PartSizes":
        usual = preferred or max(
            SMALLEST_NBYTES, min(_USUAL_NBYTES, buffer_nbytes // 4 // MIB * MIB)
        )
        if size is None:
            return cls(usual, grows=True)
        if size > MAX_PARTS * LARGEST_NBYTES:
            raise LimitError(f"{size:,} bytes do not fit the parts of one S3 upload")
        return cls(max(usual, -(-size // (MAX_PARTS * MIB)) * MIB), grows=False)

    def nbytes(self, number: int) -> int:
        """Parts are numbered from 1."""
        if number > MAX_PARTS:
            raise LimitError(f"the upload needs more than {MAX_PARTS:,} parts")
        doublings = max(0, -((_EQUAL_PARTS - number) // _PARTS_PER_DOUBLING)) if self.grows else 0
        return min(self.first_nbytes << doublings, LARGEST_NBYTES)


class PartBuffer:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._memory = anonymous_mmap(capacity)

    def fill(self, data: memoryview) -> int:
        """Append what fits. Blocks, but without the GIL unless `data` is read-only."""
        nbytes = min(len(data), self.capacity - self.nbytes)
        source = data[:nbytes].tobytes() if data.readonly else address_of(data)
        ctypes.memmove(address_of(self._memory) + self.nbytes, source, nbytes)
        self.nbytes += nbytes
        return nbytes

    def body(self) -> "Body":
        return Body(memoryview(self._memory)[: self.nbytes])

    def free(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)


class Body(io.RawIOBase):
    """A part as a file: botocore takes no memoryview, and would copy bytes."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def __len__(self) -> int:
        return len(self._data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, len(self._data))[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._data[self._position :][: None if size < 0 else size]
        self._position += len(data)
        return data.tobytes()
