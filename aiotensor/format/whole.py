"""The checksums that other formats keep of a whole tensor."""

import hashlib
from dataclasses import dataclass

from zlib_ng import zlib_ng  # its CRC is twenty times as fast as zlib's


@dataclass(frozen=True)
class Hashes:
    crc32: int | None = None
    sha256: bytes | None = None
    prefix: bytes = b""
    """What is hashed before the data."""
    advice: str = ""

    def begin(self) -> "RunningHashes":
        return RunningHashes(self)


class RunningHashes:
    def __init__(self, expected: Hashes) -> None:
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
