"""One version of an object behind HTTP, read by ranges or, failing that, downloaded once."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial

from aiotensor.core.errors import SourceChangedError, TransportError
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.base import ThreadedSource
from aiotensor.drivers.http.reply import (
    BodySink,
    ContentRange,
    Reply,
    Validators,
    content_coding,
    error_for_status,
    without_resuming,
)
from aiotensor.drivers.http.route import Route
from aiotensor.drivers.spool import PIECE_NBYTES, Spool

_HEAD_NBYTES = 64 << 10


def _range(offset: int, nbytes: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + nbytes - 1}"}


class HttpSource(ThreadedSource):
    def __init__(self, url: str, route: Route, workers: ThreadPool) -> None:
        self.url = url
        self.size = 0
        self.version: str | None = None
        self._route = route
        self._workers = workers
        self._validators = Validators(None, None)
        self._head = memoryview(b"")
        self._spool: Spool | None = None
        self._downloading = asyncio.Lock()

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, route: Route, workers: ThreadPool) -> AsyncIterator["HttpSource"]:
        async with aclosing(cls(url, route, workers)) as source:
            with without_resuming():
                await source._probe()
            yield source

    async def _probe(self) -> None:
        def place_for(reply: Reply) -> memoryview | None:
            if reply.status != 206 or content_coding(reply):
                return None
            part = ContentRange.of(reply, offset=0, nbytes=_HEAD_NBYTES)
            if part.total is None:
                return None
            self.size, self._head = part.total, memoryview(bytearray(part.nbytes))
            return self._head

        # A ranged GET, as signed URLs refuse HEAD; and every format starts by reading this.
        async with self._route.get(_range(0, _HEAD_NBYTES), BodySink(place_for)) as reply:
            if self._head:
                return self._pin(reply)
            if reply.status not in (206, 416):
                return await self._open_whole(reply)
        # The object is empty, stored compressed or of unknown size: ranges are no use.
        async with self._route.get({}) as reply:
            await self._open_whole(reply)

    def _pin(self, reply: Reply) -> None:
        self._validators = Validators.of(reply)
        self.version = self._validators.strong_etag

    async def _open_whole(self, reply: Reply) -> None:
        if reply.status != 200:
            raise error_for_status(reply)
        self._pin(reply)
        self._spool = await self._download(reply)
        self.size = self._spool.size

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        if offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
            return
        done = 0
        try:
            while done < len(buffer) and not self._spool:
                done += await self._read_some(buffer[done:], offset + done, on_filled)
        except TransportError as error:
            error.nbytes_done += done
            raise
        if self._spool and done < len(buffer):
            self._check_size(self._spool.size)
            await self._spool.read_into(buffer[done:], offset=offset + done)

    async def _read_some(
        self, buffer: memoryview, offset: int, on_filled: Callable[[], None] | None
    ) -> int:
        def landed(nbytes: int) -> None:
            if on_filled and nbytes == len(buffer):
                on_filled()

        sink = BodySink(partial(self._place_for, buffer, offset), landed)
        headers = _range(offset, len(buffer)) | self._validators.conditions()
        async with self._route.get(headers, sink) as reply:
            if sink.nbytes:
                return sink.nbytes
            if reply.status in (404, 410, 416):
                raise SourceChangedError("the object was removed or cut while being read")
            if reply.status != 200:
                raise error_for_status(reply)
            self._validators.check(reply)
            if not self._spool and not self._downloading.locked():
                async with self._downloading:
                    self._spool = await self._download(reply)
        async with self._downloading:  # another read may be fetching the whole body
            return 0

    def _place_for(self, buffer: memoryview, offset: int, reply: Reply) -> memoryview | None:
        if reply.status != 206:
            return None
        self._validators.check(reply)
        if content_coding(reply):
            raise TransportError("the server compressed one range but not another")
        part = ContentRange.of(reply, offset=offset, nbytes=len(buffer))
        self._check_size(part.total)
        return buffer[: part.nbytes]

    def _check_size(self, size: int | None) -> None:
        if size not in (None, self.size):
            raise SourceChangedError(f"the object's size changed from {self.size:,} to {size:,}")

    async def _download(self, reply: Reply) -> Spool:
        spool = Spool(self._workers)
        try:
            inflater = _Inflater(spool, coding) if (coding := content_coding(reply)) else None
            piece = memoryview(bytearray(PIECE_NBYTES))
            with without_resuming():
                while nbytes := await reply.read_into(piece):
                    await self._workers.run((inflater or spool).append, piece[:nbytes])
            if inflater and not inflater.has_ended:
                raise TransportError("the compressed body is cut short", retryable=True)
        except BaseException:
            await spool.aclose()
            raise
        return spool

    async def aclose(self) -> None:
        if self._spool:
            await self._spool.aclose()


class _Inflater:
    def __init__(self, spool: Spool, coding: str) -> None:
        if coding not in ("gzip", "x-gzip", "deflate"):
            raise TransportError(f"the server used the unknown content coding {coding[:40]!r}")
        self._spool = spool
        self._stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)  # gzip or zlib

    @property
    def has_ended(self) -> bool:
        return self._stream.eof

    def append(self, data: bytes | memoryview) -> None:
        try:
            while inflated := self._stream.decompress(data, PIECE_NBYTES):
                self._spool.append(inflated)
                data = self._stream.unconsumed_tail
        except zlib.error:
            raise TransportError("the compressed body is damaged", retryable=True) from None
