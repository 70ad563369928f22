from contextlib import asynccontextmanager

import aiotensor


class MemoryStore:
    """A driver for `test://` that records its reads, and lets a test step in."""

    def __init__(self):
        self.objects = {}
        self.reads = []
        self.options = []
        self.inflight_nbytes = self.peak_nbytes = self.active = self.peak_active = 0
        self.opened = self.closed = 0

    @classmethod
    def register(cls):
        store = cls()
        aiotensor.register_driver("test", lambda **options: store.options.append(options) or store)
        return store

    async def before_read(self, offset, nbytes):
        pass

    async def before_chunk(self, number):
        pass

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
