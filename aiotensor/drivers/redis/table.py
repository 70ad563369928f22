"""A small table of texts in one Redis key, which several writers change at once.

It is a JSON object rather than a hash, so that it needs only the commands that saving needs anyway.
The key exists only while the table has an entry.
"""

from contextlib import suppress
from functools import partial

import msgspec

from aiotensor.drivers.records import Request
from aiotensor.drivers.redis.server import Server

# ARGV: the entry's ID, its text or '' to remove it, and the key's lifetime or '0' for no limit.
# A full server lets a script write once it has deleted, so a removal always works.
_CHANGE = """
local entries = cjson.decode(redis.call('GET', KEYS[1]) or '{}')
if ARGV[2] == '' then
  if not entries[ARGV[1]] then return end
  entries[ARGV[1]] = nil
  redis.call('DEL', KEYS[1])
else entries[ARGV[1]] = ARGV[2] end
if not next(entries) then return end
if ARGV[3] == '0' then redis.call('SET', KEYS[1], cjson.encode(entries))
else redis.call('SET', KEYS[1], cjson.encode(entries), 'PX', ARGV[3]) end
"""
_READ = "return redis.call('GET', KEYS[1])"


class Table:
    """Implements `Records`. Every method is safe to repeat."""

    def __init__(self, server: Server, key: str, request: Request, ttl_ms: int = 0) -> None:
        self._server = server
        self._key = key
        self._request = request
        self._ttl_ms = ttl_ms

    async def put(self, record_id: str, data: bytes, *, overwrite: bool = True) -> None:
        """`overwrite` is ignored, because Redis always honours that option for a save."""
        arguments = [record_id, data, self._ttl_ms]
        await self._request(partial(self._server.eval_once, _CHANGE, [self._key], arguments))

    async def remove(self, record_id: str) -> None:
        await self.put(record_id, b"")

    async def exists(self, record_id: str) -> bool:
        return record_id in await self.read_others("")

    async def read_others(self, own_id: str) -> dict[str, bytes]:
        value = await self._request(partial(self._server.eval_once, _READ, [self._key], []))
        with suppress(msgspec.MsgspecError):
            entries = msgspec.json.decode(value or b"{}", type=dict[str, str])
            return {id_: text.encode() for id_, text in entries.items() if id_ != own_id}
        return {}
