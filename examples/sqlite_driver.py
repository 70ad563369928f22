"""A complete driver that stores `sqlite://name` objects in one SQLite database.

Each write inserts its bytes as rows of `chunks`, under a new random version. It then commits by
pointing the object's row in `objects` at that version, so readers never see half a write. A trigger
deletes the chunks of the version that was replaced.
"""

import asyncio
import sqlite3
import uuid
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import aiotensor

SCHEMA = """CREATE TABLE IF NOT EXISTS objects (url PRIMARY KEY, version, size);
CREATE TABLE IF NOT EXISTS chunks (version, start, data, PRIMARY KEY (version, start));
CREATE TRIGGER IF NOT EXISTS tidy AFTER UPDATE ON objects
BEGIN DELETE FROM chunks WHERE version = old.version; END"""
# Takes (version, start, end). Returns the part of each chunk that lies in that byte range.
READ_RANGE = """SELECT substr(data, max(?2 - start, 0) + 1, ?3 - max(start, ?2)) FROM chunks
WHERE version = ?1 AND start < ?3 AND start + length(data) > ?2 ORDER BY start"""
# Takes (url, version, size, overwrite). Returns no row if the URL exists and overwrite is false.
PUBLISH = """INSERT INTO objects VALUES (?1, ?2, ?3)
ON CONFLICT DO UPDATE SET version = ?2, size = ?3 WHERE ?4 RETURNING 1"""


class SqliteDriver:
    """The driver. Its `database` argument, a path, comes from the caller's `storage_options`."""

    def __init__(self, *, database):
        self._database = database
        with closing(sqlite3.connect(database)) as connection:
            connection.executescript(SCHEMA)

    async def _query(self, sql, *parameters):
        """Run one statement as its own transaction, in a thread, and return its rows."""

        def run():
            with closing(sqlite3.connect(self._database, timeout=60)) as connection, connection:
                return connection.execute(sql, parameters).fetchall()

        task = asyncio.create_task(asyncio.to_thread(run))
        try:
            return await asyncio.shield(task)
        finally:
            # A thread cannot be cancelled, so wait for it even if this call was.
            await asyncio.wait([task])

    @asynccontextmanager
    async def open(self, url):
        """Yield a source that reads only the version of the object that is current now."""
        found = await self._query("SELECT version, size FROM objects WHERE url = ?", url)
        if not found:
            raise aiotensor.NotFoundError("no such object")
        [(version, size)] = found

        async def read_into(buffer, *, offset):
            rows = await self._query(READ_RANGE, version, offset, offset + len(buffer))
            if not rows:
                raise aiotensor.SourceChangedError("the object was replaced")
            buffer[:] = b"".join(data for (data,) in rows)

        yield SimpleNamespace(size=size, version=version, read_into=read_into)

    async def write(self, url, chunks, *, size, overwrite, if_version, durable):
        """Store `chunks` as a new version, and publish it after the last chunk is in."""
        if if_version is not None:
            raise ValueError("this driver cannot replace a given version")
        version, size = uuid.uuid4().hex, 0
        try:
            async for chunk in chunks:
                await self._query("INSERT INTO chunks VALUES (?,?,?)", version, size, bytes(chunk))
                size += len(chunk)
        except BaseException:
            await self._query("DELETE FROM chunks WHERE version = ?", version)
            raise
        if not await self._query(PUBLISH, url, version, size, overwrite):
            await self._query("DELETE FROM chunks WHERE version = ?", version)
            raise aiotensor.AlreadyExistsError("the name is taken")
