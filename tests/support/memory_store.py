"""An in-memory driver with which tests observe, delay or fail reads and writes."""

from contextlib import asynccontextmanager

import aiotensor


class MemoryStore:
    """A driver for `test://` URLs. Replace `before_read` or `before_chunk` to delay or fail I/O.

    - `objects`: the stored bytes, by URL.
    - `reads`: the (offset, nbytes) of every read that was started.
    - `options`: the storage options of each request to create the driver.
    - `active`, `inflight_nbytes`: the number and total size of the reads in flight.
    - `peak_active`, `peak_nbytes`: the highest values of `active` and `inflight_nbytes`.
    - `opened`: how many sources are open now.
    - `closed`: how many times the driver was closed.
    """

    def __init__(self):
        self.objects = {}
        self.reads = []
        self.options = []
        self.inflight_nbytes = self.peak_nbytes = self.active = self.peak_active = 0
        self.opened = self.closed = 0

    @classmethod
    def register(cls):
        """Create a store, register it as the driver for `test://`, and return it."""
        store = cls()

        def create_driver(**options):
            store.options.append(options)
            return store

        aiotensor.register_driver("test", create_driver)
        return store

    async def before_read(self, offset, nbytes):
        """Awaited in every read, before the buffer is filled."""

    async def before_chunk(self, number):
        """Awaited in a write before each chunk is stored. `number` counts from 0."""

    @property
    def read_nbytes(self):
        return sum(nbytes for _, nbytes in self.reads)

    @asynccontextmanager
    async def open(self, url):
        if url not in self.objects:
            raise aiotensor.NotFoundError(f"nothing at {url}")
        self.opened += 1
        try:
            yield _Source(self, self.objects[url])
        finally:
            self.opened -= 1

    async def write(self, url, chunks, *, size, overwrite, if_version, durable):
        parts = []
        async for chunk in chunks:
            await self.before_chunk(len(parts))
            parts.append(bytes(chunk))
        self.objects[url] = b"".join(parts)
        assert size in (None, len(self.objects[url]))

    async def aclose(self):
        self.closed += 1


class _Source:
    version = None

    def __init__(self, store, data):
        self.size = len(data)
        self._store = store
        self._data = memoryview(data)

    async def read_into(self, buffer, *, offset):
        store, nbytes = self._store, len(buffer)
        assert nbytes and offset + nbytes <= self.size
        store.reads.append((offset, nbytes))
        store.active += 1
        store.inflight_nbytes += nbytes
        store.peak_active = max(store.peak_active, store.active)
        store.peak_nbytes = max(store.peak_nbytes, store.inflight_nbytes)
        try:
            await store.before_read(offset, nbytes)
            buffer[:] = self._data[offset : offset + nbytes]
        finally:
            store.active -= 1
            store.inflight_nbytes -= nbytes
