"""A complete driver: sqlite://name, for objects in one database, as rows of a generation."""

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
OVERLAPPING = """SELECT substr(data, max(?2 - start, 0) + 1, ?3 - max(start, ?2)) FROM chunks
WHERE version = ?1 AND start < ?3 AND start + length(data) > ?2 ORDER BY start"""
PUBLISH = """INSERT INTO objects VALUES (?1, ?2, ?3)
ON CONFLICT DO UPDATE SET version = ?2, size = ?3 WHERE ?4 RETURNING 1"""


class SqliteDriver:
    def __init__(self, *, database):
        self._database = database
        with closing(sqlite3.connect(database)) as connection:
            connection.executescript(SCHEMA)

    async def _query(self, sql, *parameters):
        def run():
            with closing(sqlite3.connect(self._database, timeout=60)) as connection, connection:
                return connection.execute(sql, parameters).fetchall()

        job = asyncio.create_task(asyncio.to_thread(run))
        try:
            return await asyncio.shield(job)
        finally:
            await asyncio.wait([job])  # a thread cannot be cancelled, and must not outlive us

    @asynccontextmanager
    async def open(self, url):
        found = await self._query("SELECT version, size FROM objects WHERE url = ?", url)
        if not found:
            raise aiotensor.NotFoundError("no such object")
        [(version, size)] = found

        async def read_into(buffer, *, offset):
            rows = await self._query(OVERLAPPING, version, offset, offset + len(buffer))
            if not rows:
                raise aiotensor.SourceChangedError("the object was replaced")
            buffer[:] = b"".join(data for (data,) in rows)

        yield SimpleNamespace(size=size, version=version, read_into=read_into)

    async def write(self, url, chunks, *, size, overwrite, if_version, durable):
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
