"""Saves or deletes an object in Redis atomically, by the protocol of `drivers.commit`.

`layout` describes the head, the chunks and their generations. A save has three steps:

1. It writes its chunks under a new generation, which no reader knows of yet. Each chunk expires
   after the `lease`, and a background task renews the leases. The chunks of a killed writer
   therefore disappear by themselves. (This lease is a Redis expiry, not a share of the memory
   budget.)
2. It reads the current head, and checks `overwrite` and `if_version` against it.
3. It runs one Lua script, the swap, which is the commit. If the head is unchanged and all new
   chunks exist, the script gives the new chunks their final lifetime, replaces the head, and sets
   the old chunks to expire after the `grace` period, in which readers can finish. If another writer
   has changed the head, the save returns to step 2.

A delete is steps 2 and 3 with no chunks and an empty head.

In a cluster, or behind a sharding proxy, the chunks are spread over the nodes and the script can
reach only the head. The writer gives the new chunks their final lifetime just before the swap, and
expires the old chunks just after it. If it dies in that interval, the published object is intact,
and `journal` lets the next writer expire what is left.

The invariants are:

- The bytes of a chunk never change, so a reader of one generation never sees a mixture.
- A head is published only after all its chunks were found, and the chunks outlive the head.
- A chunk's SET or renewal may be repeated, or may arrive after the swap. SET uses NX and a renewal
  only extends an existing expiry, so neither can shorten the life of a published chunk.
- The swap may be repeated, because it recognizes its own head.
- A swap names the head that it replaces, so one that arrives after a later save does nothing.
- A generation is published at most once, because its chunks start to expire when it is replaced.
"""

import asyncio
import secrets
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from aiotensor.core.errors import AiotensorError, NotFoundError, StoreFullError, TransportError
from aiotensor.core.tasks import cancel_and_wait, map_concurrently
from aiotensor.drivers.base import Buffers, as_list, check_conditions
from aiotensor.drivers.commit import (
    DRIVER_CLEAN_UP_SECONDS,
    Commit,
    State,
    clean_up,
    finish_request,
)
from aiotensor.drivers.redis import journal, layout, socket_client
from aiotensor.drivers.redis.layout import Head
from aiotensor.drivers.redis.server import CrossSlotError, ReplicaError
from aiotensor.drivers.redis.socket_client import SocketClient
from aiotensor.drivers.retry import retrying

MAX_CONCURRENT_SETS = 8
"""The limit for the SETs that go through redis-py, each of which needs a copy of its chunk."""
# More than the chunks in one buffer of a save, so that all their waits for the GIL overlap.
_MAX_SETS_IN_FLIGHT = 32

# KEYS: the head, then the new chunks, then the old chunks.
# ARGV: the expected head, the new head, the number of new chunks, ttl, grace, and ttl + grace.
# An empty string stands for no head. The script returns 'done', 'raced' if the stored head is not
# the expected one, or 'lost' if a new chunk is missing.
# Redis does not undo a script that fails, so nothing may fail once the head has changed. For this
# reason the old chunks are expired with pcall, which ignores errors.
_SWAP_SCRIPT = """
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

# The swap for a sharded server. KEYS: the head, the journal and the new generation's claim.
# ARGV: the expected head, the new head, ttl, the new generation, and the old generation with its
# number of chunks. The replies are the same, and 'lost' means that a sweep retired the generation.
_SHARDED_SWAP_SCRIPT = f"""{journal.PRELUDE}
local expected, head, ttl, new, old = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if found == head then return 'done' end
if found ~= expected then return 'raced' end
if head == '' then redis.call('DEL', KEYS[1])
elseif not (journal[new] and journal[new].pending) then return 'lost'
elseif ttl == '0' then redis.call('SET', KEYS[1], head)
else redis.call('SET', KEYS[1], head, 'PX', ttl) end
journal[new] = nil
if old ~= '' then journal[old] = {{chunks = tonumber(ARGV[6]), pending = false}} end
store(redis.pcall)
redis.pcall('DEL', KEYS[3])
return 'done'
"""

# Renews one chunk's lease. A renewal may arrive after the swap, so it only extends an existing
# expiry. PEXPIRE with GT would do the same, but needs Redis 7.
_RENEW_SCRIPT = """
local left = redis.call('PTTL', KEYS[1])
if left >= 0 and left < tonumber(ARGV[1]) then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
"""


@dataclass(frozen=True)
class Lifetimes:
    """The storage options that set how long keys live, converted to milliseconds."""

    lease: int
    """How long an unpublished chunk lives unless it is renewed."""
    grace: int
    """How long chunks outlive their head, so that readers can finish."""
    ttl: int
    """How long the published object lives. Zero means forever."""


def _lost_chunks_error() -> StoreFullError:
    return StoreFullError(
        "chunks were evicted, lost in a failover or past their lease before the save ended"
    )


def _is_refusal(error: Exception) -> bool:
    """Whether a script's error is the server's reply. No swap fails once the head has changed."""
    if isinstance(error, TransportError) and error.retryable:
        return isinstance(error, ReplicaError)
    return isinstance(error, AiotensorError)


class ObjectWriter:
    """Performs one save or one delete of one object."""

    def __init__(
        self,
        sockets: SocketClient,
        name: str,
        chunk_nbytes: int,
        lifetimes: Lifetimes,
        commit: Commit,
    ) -> None:
        self._sockets = sockets
        self._server = sockets.server
        self._name = name
        self._chunk_nbytes = chunk_nbytes
        self._lifetimes = lifetimes
        self._generation = secrets.token_hex(16)
        self._prefix = layout.chunk_prefix(name, self._generation)
        self._keys: list[str] = []
        """The keys of the new chunks, including any whose SET is still in flight."""
        self._copies = asyncio.Semaphore(MAX_CONCURRENT_SETS)
        self._journal = journal.Journal(self._server, name)
        self._is_announced = False
        """True once the journal may list this generation."""
        self._is_announcing = False
        """True while the request that adds it to the journal has had no reply."""
        self._open_commits = journal.OpenCommits(self._server)
        self._is_listed = False
        """True once the table of open commits may list this one."""
        self._commit = commit

    async def save(
        self, chunks: AsyncIterable[Buffers], *, overwrite: bool, if_version: str | None
    ) -> None:
        """Write `chunks` as a new generation, and publish it.

        A failed save removes its chunks, unless they may have been published.
        """
        # This only fails early. The conditions are checked again for the swap.
        await self._read_head(overwrite, if_version)
        renewing = asyncio.create_task(self._renew_leases())
        try:
            try:
                size = await self._write_all(chunks)
            finally:
                await cancel_and_wait([renewing])
            head = Head(layout.LAYOUT_VERSION, self._generation, size, self._chunk_nbytes)
            await finish_request(self._publish(msgspec.json.encode(head), overwrite, if_version))
        except BaseException:
            if self._commit.state is State.NOT_SENT:
                await clean_up(self._discard, DRIVER_CLEAN_UP_SECONDS)
            raise

    async def delete(self) -> None:
        if not await finish_request(self._publish(b"", overwrite=True, if_version=None)):
            raise NotFoundError("not found")

    async def _read_head(
        self, overwrite: bool, if_version: str | None
    ) -> tuple[bytes, Head | None]:
        """Check the save's conditions, and return the stored head, both as it is and decoded.

        If there is no object, the result is empty bytes and None.
        """
        value = await retrying(partial(self._server.command, "GET", layout.head_key(self._name)))
        head = None if value is None else Head.decode(value)
        check_conditions(head.generation if head else None, overwrite, if_version)
        return value or b"", head

    async def _write_all(self, chunks: AsyncIterable[Buffers]) -> int:
        """Cut the incoming buffers into Redis chunks, write them, and return the total size.

        A chunk that lies within one buffer is sent straight from it. Only a chunk that spans
        buffers is copied.
        """
        chunk_nbytes = self._chunk_nbytes
        size = 0
        pending = bytearray()  # the start of a chunk that the next buffer continues
        async for buffers in chunks:
            values = []
            for data in as_list(buffers):
                size += len(data)
                if pending:
                    missing = chunk_nbytes - len(pending)
                    pending += data[:missing]
                    data = data[missing:]
                    if len(pending) == chunk_nbytes:
                        values.append(memoryview(pending))
                        pending = bytearray()
                whole_nbytes = len(data) - len(data) % chunk_nbytes
                starts = range(0, whole_nbytes, chunk_nbytes)
                values += [data[start : start + chunk_nbytes] for start in starts]
                pending += data[whole_nbytes:]
            await self._set_all(values)
        await self._set_all([memoryview(pending)] if pending else [])
        return size

    async def _set_all(self, values: Sequence[memoryview]) -> None:
        """Write the next chunks concurrently. No task uses `values` after this returns."""
        layout.check_chunk_count(len(self._keys) + len(values))

        async def set_next(value: memoryview) -> None:
            key = f"{self._prefix}{len(self._keys)}"  # the calls start in the order of `values`
            self._keys.append(key)
            # A SET that is cut off could create its key after `_discard`.
            await retrying(lambda: finish_request(self._send(key, value)))

        await map_concurrently(values, set_next, _MAX_SETS_IN_FLIGHT)

    async def _send(self, key: str, value: memoryview) -> None:
        """Make one attempt at writing a chunk, falling back to redis-py if necessary."""
        lease = self._lifetimes.lease
        node = self._server.node_for(key)
        if not await self._sockets.run(node, socket_client.set_value, key, value, lease):
            # redis-py gets a copy, because a connection that it has closed may go on sending
            # from the buffer after the caller has reused it.
            async with self._copies:
                await self._server.command(
                    "SET", key, value.tobytes(), *socket_client.set_options(lease)
                )

    async def _renew_leases(self) -> None:
        """Renew the lease of every chunk three times per lease period, until cancelled."""
        lease = self._lifetimes.lease
        while True:
            await asyncio.sleep(lease / 3000)  # a third of the lease, in seconds
            keys = list(self._keys)
            with suppress(AiotensorError):  # a chunk that expires is noticed at the swap
                await self._server.commands(("EVAL", _RENEW_SCRIPT, 1, key, lease) for key in keys)

    async def _expire(self, keys: Sequence[str], milliseconds: int) -> None:
        await self._server.commands(("PEXPIRE", key, milliseconds) for key in keys)

    async def _publish(self, head: bytes, overwrite: bool, if_version: str | None) -> bool:
        """Swap in the encoded `head`, or delete the object if `head` is empty.

        Returns whether an object existed before.
        """
        lifetimes = self._lifetimes
        outcome = b"raced"
        while outcome == b"raced":
            expected, old = await self._read_head(overwrite, if_version)
            is_sharded = self._server.is_sharded  # known only once a command has connected
            if is_sharded and (head or old) and not self._is_listed:
                self._is_listed = True
                await self._open_commits.add(
                    self._generation, self._name, lifetimes.lease, lifetimes.grace
                )
            if is_sharded and head and not self._is_announced:
                await self._set_final_lifetime()
            if old:
                # A permission check on a key that does not exist. A user who may not run PEXPIRE
                # is refused here, instead of leaving the old chunks behind forever.
                await self._expire([self._prefix], lifetimes.grace)
            swap = self._sharded_swap if is_sharded else self._single_server_swap
            try:
                outcome = await retrying(partial(swap, expected, head, old))
            except CrossSlotError:
                if is_sharded:
                    raise
                self._server.is_sharded = True  # a proxy that presents itself as one server
                continue
            if outcome == b"raced" and self._commit.state is State.UNKNOWN:
                # An attempt whose reply was lost may have published this generation, and another
                # writer may have replaced it since. Its chunks could be expiring, so it must not
                # be published again. This save counts as having come just before the other one.
                await self._expire(self._keys, lifetimes.grace)
                if is_sharded:
                    await self._journal.forget(self._generation)
                other_head, _ = await self._read_head(overwrite, if_version)
                if head and not other_head:
                    raise TransportError("a reply was lost and the object is gone; save it again")
                break
        if outcome == b"lost":
            raise _lost_chunks_error()
        self._commit.state = State.COMMITTED
        if is_sharded:
            with suppress(AiotensorError):  # the commit has succeeded, whatever happens here
                await self._journal.sweep(lifetimes.grace)
                if self._is_listed:
                    await self._open_commits.remove(self._generation)
                await self._open_commits.sweep_overdue()
        return bool(expected)

    async def _single_server_swap(self, expected: bytes, head: bytes, old: Head | None) -> bytes:
        ttl, grace = self._lifetimes.ttl, self._lifetimes.grace
        keys = [
            layout.head_key(self._name),
            *self._keys,
            *(old.chunk_keys(self._name) if old else ()),
        ]
        arguments = [expected, head, len(self._keys), ttl, grace, ttl + grace]
        return await self._swap(_SWAP_SCRIPT, keys, arguments)

    async def _sharded_swap(self, expected: bytes, head: bytes, old: Head | None) -> bytes:
        retired = (old.generation, old.chunk_count) if old else ("", 0)
        arguments = [expected, head, self._lifetimes.ttl, self._generation, *retired]
        keys = self._journal.keys(self._generation)
        return await self._swap(_SHARDED_SWAP_SCRIPT, keys, arguments)

    async def _swap(self, script: str, keys: list[str], arguments: Sequence[object]) -> bytes:
        """Make one attempt at a swap script."""
        with self._commit.attempt(_is_refusal) as refused:
            outcome: bytes = await self._server.eval_once(script, keys, arguments)
            if outcome != b"done":
                refused()
        return outcome

    async def _set_final_lifetime(self) -> None:
        """On a sharded server, give the new chunks their final lifetime and check they exist."""
        self._is_announced = True
        self._is_announcing = True
        await self._journal.announce(self._generation, len(self._keys), self._lifetimes.lease)
        self._is_announcing = False
        if self._lifetimes.ttl:
            await self._expire(self._keys, self._lifetimes.ttl + self._lifetimes.grace)
        else:
            await self._server.commands(("PERSIST", key) for key in self._keys)
        if not all(await self._server.commands(("STRLEN", key) for key in self._keys)):
            raise _lost_chunks_error()

    async def _discard(self) -> None:
        """Remove the chunks of a failed save."""
        with suppress(AiotensorError):  # they expire, or the journal lists them
            await self._server.commands(("UNLINK", key) for key in self._keys)
            if self._is_announced:
                await self._journal.forget(self._generation)
            if self._is_listed and not self._is_announcing:  # it could still create the journal
                await self._open_commits.remove(self._generation)
