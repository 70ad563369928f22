"""Reads a file that tensorizer's `to_redis` has stored.

tensorizer cuts its file into values of varying size. Each key starts with the model's name and ends
with the value's offset in the file, so scanning the keys reveals the layout. Nothing identifies a
version, so the driver cannot detect that such a model was replaced during a load.
"""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.drivers.redis.layout import ValueRange
from aiotensor.drivers.redis.server import Server

_FIRST_KEY_SUFFIX = b":header:0"  # follows the model's name in the key of the file's first value
_MAX_RANGE_NBYTES = 1 << 20  # kept small, because the server makes a copy of each reply


@dataclass(frozen=True)
class TensorizerFile:
    """The values of one stored file, in the order of their offsets."""

    offsets: list[int]
    """Where each value starts in the file."""
    values: list[ValueRange]

    @property
    def size(self) -> int:
        return self.offsets[-1] + self.values[-1].nbytes

    @classmethod
    async def find(cls, server: Server, name: str) -> "TensorizerFile | None":
        """Scan for the keys of the model `name`. Returns None if there is no such model."""
        if not await server.command("STRLEN", name.encode() + _FIRST_KEY_SUFFIX):
            return None
        found = await server.with_client(partial(_scan, name.encode()))
        lengths = await server.commands(("STRLEN", key) for _, key in found)
        file = cls([], [])
        for (offset, key), nbytes in zip(found, lengths, strict=True):
            if not nbytes:
                continue  # an empty tensor, whose key has the same offset as the next header
            if file.values and offset < file.size:
                raise FormatError("its keys overlap; some may be left from an earlier to_redis")
            file.offsets.append(offset)
            file.values.append(ValueRange(key, 0, nbytes, is_whole_value=True))
        return file if file.values else None

    def value_ranges(self, offset: int, nbytes: int) -> Iterator[ValueRange]:
        """Yield, in order, the ranges of values that hold `nbytes` of the file from `offset`."""
        end = offset + nbytes
        while offset < end:
            number = bisect.bisect(self.offsets, offset) - 1
            value, start = self.values[number], offset - self.offsets[number]
            taken = min(value.nbytes - start, end - offset, _MAX_RANGE_NBYTES)
            if number < 0 or taken <= 0:  # no value holds this offset
                raise missing_key_error()
            yield ValueRange(value.key, start, taken, taken == value.nbytes)
            offset += taken


def missing_key_error() -> IntegrityError:
    return IntegrityError("a key of the model is missing or cut: evicted, or left out by to_redis")


async def _scan(prefix: bytes, client: Any) -> list[tuple[int, bytes]]:
    """Return the offset and key of each of a model's values, sorted by offset."""
    pattern = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", prefix) + b":*"  # escapes glob characters
    keys = {key async for key in client.scan_iter(pattern, count=10_000, _type="string")}
    # The scan for "a" also finds the keys of a model called "a:b", which must be left out.
    other_models = tuple(
        key[: -len(_FIRST_KEY_SUFFIX)] + b":"
        for key in keys - {prefix + _FIRST_KEY_SUFFIX}
        if key.endswith(_FIRST_KEY_SUFFIX)
    )
    found = []
    for key in keys:
        offset = key.rpartition(b":")[2]
        if not key.startswith(other_models) and offset.isdigit() and len(offset) < 20:
            found.append((int(offset), key))
    return sorted(found)
