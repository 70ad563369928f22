"""Encodes and decodes one chunk of a compressed file or of a delta.

docs/aiot-format.md specifies the encodings. Both split numbers into *byte planes*, the first byte
of every number, then the second, and so on, because each plane has statistics of its own. The sign
and exponent of a weight compress well, and the rest of it is noise.

The functions block, release the GIL for their long steps, and treat what they decode as untrusted.
Importing this module imports NumPy, so do that in a worker.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import zstandard

from aiotensor.core.errors import IntegrityError
from aiotensor.format import limits

_LENGTH = struct.Struct("<I")
_GAP_WIDTH = 4

# A plane of numbers has almost no repeats, and a short match costs more than the bytes it replaces.
# These settings leave the work to zstd's Huffman coder.
_FEW_MATCHES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


class Changes(NamedTuple):
    """The numbers of a chunk that differ from its base's, as two NumPy arrays."""

    positions: Any
    amounts: Any
    """What to add at each position. The amounts are unsigned, and sums wrap around."""

    @property
    def nbytes(self) -> int:
        return int(self.positions.nbytes + self.amounts.nbytes)

    def apply_to(self, chunk: memoryview) -> None:
        numpy.add.at(numpy.frombuffer(chunk, self.amounts.dtype), self.positions, self.amounts)


def compress(chunk: memoryview, width: int) -> bytes | None:
    """Return the chunk as compressed planes of `width`-byte numbers, or None if that is no less."""
    # Single bytes may be text or a mask, which do have repeats.
    settings: Any = {"compression_params": _FEW_MATCHES} if width > 1 else {"level": 1}
    numbers = numpy.frombuffer(chunk, f"<u{width}")
    # Shifts and casts are vectorized, and a strided copy of bytes is not.
    shifted = (numbers >> (8 * byte) if byte else numbers for byte in range(width))
    planes = (plane.astype(numpy.uint8, copy=False) for plane in shifted)
    packed = _pack(planes, zstandard.ZstdCompressor(**settings))
    packed = packed.ljust(limits.min_compressed_nbytes(len(chunk)), b"\0")
    return packed if len(packed) < len(chunk) else None


def decompress(stored: memoryview, chunk: memoryview, width: int) -> None:
    """Fill `chunk` from the result of `compress`."""
    rest = _unpack(stored, numpy.frombuffer(chunk, f"<u{width}"))
    if bytes(rest).strip(b"\0"):
        raise _malformed()


def encode_changes(old: memoryview, new: memoryview, width: int) -> bytes | None:
    """Return what turns `old` into `new`, or None if so much has changed that `new` is better."""
    before, after = numpy.frombuffer(old, f"<u{width}"), numpy.frombuffer(new, f"<u{width}")
    is_changed = before != after
    if numpy.count_nonzero(is_changed) > len(after) // 2:
        return None
    positions = numpy.flatnonzero(is_changed)
    gaps = positions.astype(f"<u{_GAP_WIDTH}")
    gaps[1:] -= gaps[:-1] + 1
    # A weight mostly moves to a neighbouring value, so its bits change by about 1 up or down.
    differences = (after.take(positions) - before.take(positions)).view(f"<i{width}")
    zigzag = ((differences << 1) ^ (differences >> (8 * width - 1))).view(f"<u{width}")
    compressor = zstandard.ZstdCompressor(compression_params=_FEW_MATCHES)
    # These arrays are short, so one call for all planes beats several that each wait for the GIL.
    tables = (array.view(numpy.uint8).reshape(-1, array.itemsize) for array in (gaps, zigzag))
    planes = (plane for table in tables for plane in table.T.copy())
    packed = _LENGTH.pack(len(positions)) + _pack(planes, compressor)
    return packed if len(packed) <= len(new) // 2 else None


def decode_changes(stored: memoryview, length: int, width: int) -> Changes:
    """Decode the result of `encode_changes`, for a chunk of `length` numbers."""
    count, stored = _take_length(stored)
    if count > length:
        raise _malformed()
    gaps, zigzag = numpy.empty(count, f"<u{_GAP_WIDTH}"), numpy.empty(count, f"<u{width}")
    if _unpack(_unpack(stored, gaps), zigzag):
        raise _malformed()
    positions = numpy.add(gaps, 1, dtype=numpy.int64)
    positions[:1] -= 1
    positions.cumsum(out=positions)
    if count and positions[-1] >= length:
        raise _malformed()
    return Changes(positions, (zigzag >> 1) ^ -(zigzag & 1))


def _pack(planes: Iterable[Any], compressor: zstandard.ZstdCompressor) -> bytes:
    parts: list[Any] = []
    for plane in planes:
        frame = compressor.compress(plane)
        shorter: Sequence[int] = frame if len(frame) < len(plane) else plane
        parts += [_LENGTH.pack(len(shorter)), shorter]
    return b"".join(parts)


def _unpack(stored: memoryview, numbers: Any) -> memoryview:
    """Fill `numbers` from the planes at the start of `stored`, and return the rest of that."""
    decompressor = zstandard.ZstdDecompressor()
    for byte in range(numbers.itemsize):
        nbytes, stored = _take_length(stored)
        if nbytes > min(len(stored), len(numbers)):
            raise _malformed()
        data: bytes | memoryview = stored[:nbytes]
        stored = stored[nbytes:]
        is_zero = False  # as the high bytes of gaps mostly are
        if nbytes < len(numbers):
            try:
                # The library allocates whatever size the frame claims, and then holds it to that.
                if zstandard.frame_content_size(data) != len(numbers):
                    raise _malformed()
                data = decompressor.decompress(data, allow_extra_data=False)
                is_zero = data == bytes(len(data))
            except zstandard.ZstdError:
                raise _malformed() from None
        plane = numpy.frombuffer(data, numpy.uint8)
        if not byte:
            numbers[:] = plane
        elif not is_zero:
            numbers |= numpy.left_shift(plane, 8 * byte, dtype=numbers.dtype)
    return stored


def _take_length(stored: memoryview) -> tuple[int, memoryview]:
    if len(stored) < _LENGTH.size:
        raise _malformed()
    return _LENGTH.unpack_from(stored)[0], stored[_LENGTH.size :]


def _malformed() -> IntegrityError:
    return IntegrityError("its encoding is malformed")
