"""The journal that lets a later writer expire the chunks that a killed writer left in a cluster.

Where keys are spread over several nodes, no script can change the head and its chunks together.
The new chunks become permanent before the swap, and the old ones start to expire after it. The
journal lists each generation that is permanent but not published, with its number of chunks:

- *Pending*: its writer is about to publish it. The writer also holds a *claim*, a key that expires
  after the lease. The swap refuses a generation that is not pending.
- *Retired*: it will never be published. The swap retires the old generation, and a sweep retires a
  pending generation whose claim has expired.

Every save and delete ends with a sweep, which expires the chunks of retired generations and then
forgets them. The journal and the claims share the head's hash slot, so scripts can use them
together. They use only the commands that saving needs anyway, and they exist only during a commit.

A name may never be saved again, as with one name for each training step. So each commit is also
listed in one table for the whole server, and a sweep includes the journals of overdue commits.
"""

import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from aiotensor.core.errors import AccessError, StoreFullError
from aiotensor.drivers.redis import layout
from aiotensor.drivers.redis.server import Server
from aiotensor.drivers.redis.table import Table
from aiotensor.drivers.retry import retrying

# Starts every script that uses the journal. KEYS[1] is the head and KEYS[2] the journal.
PRELUDE = """
local found = redis.call('GET', KEYS[1]) or ''
local journal = cjson.decode(redis.call('GET', KEYS[2]) or '{}')
local function is_published(generation) return string.find(found, generation, 1, true) end
local function store(call)
  if next(journal) then call('SET', KEYS[2], cjson.encode(journal)) else call('DEL', KEYS[2]) end
end
"""

# KEYS[3]: the claim. ARGV: the generation, its number of chunks, and the lease.
_ANNOUNCE = f"""{PRELUDE}
if is_published(ARGV[1]) or journal[ARGV[1]] then return end
redis.call('SET', KEYS[3], '', 'PX', ARGV[3])
journal[ARGV[1]] = {{chunks = tonumber(ARGV[2]), pending = true}}
store(redis.call)
"""

# KEYS[3]: the claim. ARGV: the generation. Returns its number of chunks if it is now retired.
_RETIRE = f"""{PRELUDE}
local entry = journal[ARGV[1]]
if not entry then return false end
if is_published(ARGV[1]) then return 0 end
if entry.pending then
  if redis.call('EXISTS', KEYS[3]) == 1 then return false end
  entry.pending = false
  store(redis.call)
end
return entry.chunks
"""

# KEYS[3]: the claim. ARGV: the generation. A full server lets a script write once it has deleted.
_FORGET = f"""{PRELUDE}
redis.call('DEL', KEYS[3])
journal[ARGV[1]] = nil
store(redis.call)
"""

_LIST = f"""{PRELUDE}
local generations = {{}}
for generation in pairs(journal) do table.insert(generations, generation) end
return generations
"""


class Journal:
    """The journal of one object. Every method is safe to repeat."""

    def __init__(self, server: Server, name: str) -> None:
        self._server = server
        self._name = name

    def keys(self, generation: str) -> list[str]:
        """Return the keys that a script needs: the head, the journal and the generation's claim."""
        head, journal = layout.head_key(self._name), layout.journal_key(self._name)
        return [head, journal, f"{journal}:{generation}"]

    async def announce(self, generation: str, chunk_count: int, lease_ms: int) -> None:
        """List a generation as pending. Call this before its chunks become permanent."""
        await self._run(_ANNOUNCE, generation, chunk_count, lease_ms)

    async def forget(self, generation: str) -> None:
        """Remove a generation whose chunks are gone or will expire."""
        await self._run(_FORGET, generation)

    async def sweep(self, grace_ms: int) -> bool:
        """Expire the chunks of every generation that can no longer be published.

        Returns False if a generation is still pending.
        """
        is_empty = True
        for generation in map(bytes.decode, await self._run(_LIST, "")):
            chunk_count = await self._run(_RETIRE, generation)
            if chunk_count is None:
                is_empty = False
            else:
                layout.check_chunk_count(chunk_count)
                prefix = layout.chunk_prefix(self._name, generation)
                keys = (f"{prefix}{number}" for number in range(chunk_count))
                await self._server.commands(("PEXPIRE", key, grace_ms) for key in keys)
                await self.forget(generation)
        return is_empty

    async def _run(self, script: str, generation: str, *arguments: int) -> Any:
        keys = self.keys(generation)
        return await retrying(
            partial(self._server.eval_once, script, keys, [generation, *arguments])
        )


class _OpenCommit(msgspec.Struct):
    """An entry of the table of commits. It is stored as JSON, with these names."""

    name: str
    due: float
    """When the writer's lease runs out, in seconds since the epoch."""
    grace_ms: int


class OpenCommits:
    """The commits that have begun on a sharded server, and have not yet swept their journal.

    The table only leads to journals, which decide what is safe to expire. So a wrong clock does no
    harm, and a user who may not use the table's key goes without.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._table = Table(server, layout.COMMITS_KEY, retrying)

    async def add(self, generation: str, name: str, lease_ms: int, grace_ms: int) -> None:
        entry = _OpenCommit(name, time.time() + lease_ms / 1000, grace_ms)
        with suppress(AccessError, StoreFullError):  # a full server must still be able to delete
            await self._table.put(generation, msgspec.json.encode(entry))

    async def remove(self, generation: str) -> None:
        with suppress(AccessError):
            await self._table.remove(generation)

    async def sweep_overdue(self) -> None:
        for generation, data in (await self._table.read_others("")).items():
            with suppress(AccessError, msgspec.MsgspecError):
                entry = msgspec.json.decode(data, type=_OpenCommit)
                journal = Journal(self._server, entry.name)
                if entry.due < time.time() and await journal.sweep(entry.grace_ms):
                    await self._table.remove(generation)
