"""One save to Redis.

Chunks are written under a new generation with a short life, which is renewed while the save
runs, so those of a killed writer expire. One script then makes the new chunks last, swaps
the head and starts the old ones' grace period. In a cluster a script reaches only the head, so the
chunks are dealt with just before and after it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from aiotensor.core.errors import AiotensorError, NotFoundError, StoreFullError, TransportError
from aiotensor.core.tasks import cancel_and_wait, run_shielded
from aiotensor.drivers.base import check_conditions
from aiotensor.drivers.redis import bulk, layout
from aiotensor.drivers.redis.direct import Direct
from aiotensor.drivers.redis.layout import Head
from aiotensor.drivers.retry import retrying

SETS_AT_ONCE = 8
_CLEAN_UP_SECONDS = 1

# KEYS: the head, the new chunks, the old chunks. An empty head stands for none.
# Redis does not undo a script that fails, so nothing may fail once the head has changed.
_SWAP = """
local expected, head, count, ttl, grace = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
local found = redis.call('GET', KEYS[1]) or ''
if found == head then return 'done' end
if found ~= expected then return 'raced' end
for i = 2, count + 1 do
  if redis.call('EXISTS', KEYS[i]) == 0 then return 'lost' end
end
for i = 2, count + 1 do
  if ttl == '0' then redis.call('PERSIST', KEYS[i]) else redis.call('PEXPIRE', KEYS[i], ARGV[6]) end
end
if head == '' then redis.call('DEL', KEYS[1])
elseif ttl == '0' then redis.call('SET', KEYS[1], head)
else redis.call('SET', KEYS[1], head, 'PX', ttl) end
for i = count + 2, #KEYS do redis.pcall('PEXPIRE', KEYS[i], grace) end
return 'done'
"""

# It may arrive after the swap, so it only ever lengthens a life. PEXPIRE's GT needs Redis 7.
_RENEW = """
local left = redis.call('PTTL', KEYS[1])
if left >= 0 and left < tonumber(ARGV[1]) then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
"""


@dataclass(frozen=True)
class Lifetimes:
    """In milliseconds."""

    lease: int
    grace: int
    ttl: int
    """Zero for ever."""


def _lost() -> StoreFullError:
    return StoreFullError("chunks were evicted, or their lease ran out, before the save ended")


class Writing:
    def __init__(self, direct: Direct, name: str, chunk_nbytes: int, lives: Lifetimes) -> None:
        self._direct = direct
        self._server = direct.server
        self._name = name
        self._chunk_nbytes = chunk_nbytes
        self._lives = lives
        self._generation = secrets.token_hex(16)
        self._prefix = layout.chunk_prefix(name, self._generation)
        self._keys: list[str] = []
        self._may_be_published = False

    async def save(
        self, chunks: AsyncIterable[memoryview], *, overwrite: bool, if_version: str | None
    ) -> None:
        await self._current(overwrite, if_version)  # early; what counts is the swap
        renewing = asyncio.create_task(self._renew())
        try:
            try:
                size = await self._write_all(chunks)
            finally:
                await cancel_and_wait([renewing])
            head = Head(layout.LAYOUT, self._generation, size, self._chunk_nbytes)
            await run_shielded(self._publish(msgspec.json.encode(head), overwrite, if_version))
        except BaseException:
            if not self._may_be_published:
                await run_shielded(self._discard())
            raise

    async def delete(self) -> None:
        if not await run_shielded(self._publish(b"", overwrite=True, if_version=None)):
            raise NotFoundError("not found")

    async def _current(self, overwrite: bool, if_version: str | None) -> tuple[bytes, list[str]]:
        """The head as it is stored, and the keys of its chunks."""
        value = await retrying(partial(self._server.command, "GET", layout.head_key(self._name)))
        head = None if value is None else Head.decode(value)
        check_conditions(head.generation if head else None, overwrite, if_version)
        return value or b"", head.keys(self._name) if head else []

    async def _write_all(self, chunks: AsyncIterable[memoryview]) -> int:
        """Values are cut from the chunks as they come; only one that spans two is kept."""
        step = self._chunk_nbytes
        size, begun = 0, bytearray()
        async for chunk in chunks:
            data = memoryview(chunk).cast("B")
            size += len(data)
            values = []
            if begun:
                missing = step - len(begun)
                begun += data[:missing]
                data = data[missing:]
                if len(begun) == step:
                    values, begun = [memoryview(begun)], bytearray()
            whole = len(data) - len(data) % step
            values += [data[start : start + step] for start in range(0, whole, step)]
            begun += data[whole:]
            for first in range(0, len(values), SETS_AT_ONCE):
                await self._set_all(values[first : first + SETS_AT_ONCE])
        await self._set_all([memoryview(begun)] if begun else [])
        return size

    async def _set_all(self, values: Sequence[memoryview]) -> None:
        layout.check_chunk_count(len(self._keys) + len(values))
        sets = []
        for value in values:
            self._keys.append(f"{self._prefix}{len(self._keys)}")
            sets.append(asyncio.create_task(retrying(partial(self._set, self._keys[-1], value))))
        try:
            await asyncio.gather(*sets)
        finally:
            await cancel_and_wait(sets)

    async def _set(self, key: str, value: memoryview) -> None:
        sent = asyncio.create_task(self._send(key, value))
        try:
            await asyncio.shield(sent)
        except asyncio.CancelledError:  # let it arrive before the clean-up, if it soon does
            await asyncio.wait([sent], timeout=_CLEAN_UP_SECONDS)
            raise
        finally:
            await cancel_and_wait([sent])

    async def _send(self, key: str, value: memoryview) -> None:
        lease = self._lives.lease
        if not await self._direct.run(self._server.node_for(key), bulk.send, key, value, lease):
            # A copy, as a connection that redis-py has closed may go on sending what it holds.
            await self._server.command("SET", key, value.tobytes(), *bulk.setting(lease))

    async def _renew(self) -> None:
        lease = self._lives.lease
        while True:
            await asyncio.sleep(lease / 3000)
            keys = list(self._keys)
            with suppress(AiotensorError):  # a chunk that expires is noticed at the swap
                await self._server.commands(("EVAL", _RENEW, 1, key, lease) for key in keys)

    async def _expire(self, keys: Sequence[str], milliseconds: int) -> None:
        await self._server.commands(("PEXPIRE", key, milliseconds) for key in keys)

    async def _publish(self, head: bytes, overwrite: bool, if_version: str | None) -> bool:
        """Whether there was an object before."""
        lives, is_cluster = self._lives, self._server.is_cluster
        if is_cluster:
            await self._make_last()
        outcome = b"raced"
        while outcome == b"raced":
            expected, old_keys = await self._current(overwrite, if_version)
            if old_keys:  # no such key: this only refuses a user who could not retire them
                await self._expire([self._prefix], lives.grace)
            is_cluster = self._server.is_cluster
            new, old = ([], []) if is_cluster else (self._keys, old_keys)
            keys = [layout.head_key(self._name), *new, *old]
            arguments = [expected, head, len(new), lives.ttl, lives.grace, lives.ttl + lives.grace]
            outcome = await retrying(partial(self._swap, keys, arguments))
            if outcome == b"raced" and self._may_be_published:
                # Ours may have been published and replaced, and its chunks be expiring. So it is
                # never published again, and counts as having come just before the other.
                await self._expire(self._keys, lives.grace)
                other, _ = await self._current(overwrite, if_version)
                if head and not other:
                    raise TransportError("a reply was lost and the object is gone; save it again")
                break
        if outcome == b"lost":
            raise _lost()
        self._may_be_published = True
        if is_cluster:
            with suppress(AiotensorError):  # the save has succeeded
                await self._expire(old_keys, lives.grace)
        return bool(expected)

    async def _swap(self, keys: list[str], arguments: Sequence[object]) -> bytes:
        try:
            outcome: bytes = await self._server.run_once(_SWAP, keys, arguments)
        except AiotensorError as error:
            self._may_be_published |= getattr(error, "retryable", False)  # the reply may be lost
            raise
        return outcome

    async def _make_last(self) -> None:
        if self._lives.ttl:
            await self._expire(self._keys, self._lives.ttl + self._lives.grace)
        else:
            await self._server.commands(("PERSIST", key) for key in self._keys)
        if not all(await self._server.commands(("STRLEN", key) for key in self._keys)):
            raise _lost()

    async def _discard(self) -> None:
        with suppress(AiotensorError, TimeoutError):  # their lease will run out
            async with asyncio.timeout(_CLEAN_UP_SECONDS + len(self._keys) / 10_000):
                await self._server.commands(("UNLINK", key) for key in self._keys)
