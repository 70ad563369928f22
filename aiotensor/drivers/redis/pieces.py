"""A file that tensorizer's `to_redis` has stored: values whose keys end in their offsets."""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError, IntegrityError
from aiotensor.drivers.redis.layout import Run
from aiotensor.drivers.redis.server import Server

_FIRST = b":header:0"


@dataclass(frozen=True)
class Pieces:
    offsets: list[int]
    runs: list[Run]

    @property
    def size(self) -> int:
        return self.offsets[-1] + self.runs[-1].nbytes

    @classmethod
    async def find(cls, server: Server, name: str) -> "Pieces | None":
        if not await server.command("STRLEN", name.encode() + _FIRST):
            return None
        found = await server.use(partial(_scan, name.encode()))
        lengths = await server.commands(("STRLEN", key) for _, key in found)
        pieces = cls([], [])
        # An empty tensor's key has the offset of the next header, and is left out here.
        for (offset, key), nbytes in zip(found, lengths, strict=True):
            if nbytes and pieces.runs and offset < pieces.size:
                raise FormatError("its keys overlap; some may be left from an earlier to_redis")
            if nbytes:
                pieces.offsets.append(offset)
                pieces.runs.append(Run(key, 0, nbytes, True))
        return pieces if pieces.runs else None

    def runs_for(self, offset: int, nbytes: int) -> Iterator[Run]:
        end = offset + nbytes
        while offset < end:
            number = bisect.bisect(self.offsets, offset) - 1
            whole, start = self.runs[number], offset - self.offsets[number]
            # Small, as the server makes a copy of each reply.
            taken = min(whole.nbytes - start, end - offset, 1 << 20)
            if number < 0 or taken <= 0:
                raise lost()
            yield Run(whole.key, start, taken, taken == whole.nbytes)
            offset += taken


def lost() -> IntegrityError:
    return IntegrityError("a key of the model is missing or cut: evicted, or left out by to_redis")


async def _scan(prefix: bytes, client: Any) -> list[tuple[int, bytes]]:
    pattern = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", prefix) + b":*"
    keys = {key async for key in client.scan_iter(pattern, count=10_000, _type="string")}
    # Another model's name may start with this one's and a colon.
    others = tuple(
        key[: -len(_FIRST)] + b":" for key in keys - {prefix + _FIRST} if key.endswith(_FIRST)
    )
    ends = ((key.rpartition(b":")[2], key) for key in keys if not key.startswith(others))
    return sorted((int(end), key) for end, key in ends if end.isdigit() and len(end) < 20)
