"""One version of an object behind HTTP, read by ranges or, failing that, downloaded once."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from aiotensor._errors import NotFoundError, SourceChangedError, TransportError
from aiotensor._workers import Workers
from aiotensor.drivers.http.reply import Part, Reply, Validators, content_coding, refusal
from aiotensor.drivers.http.route import Route
from aiotensor.drivers.spool import PIECE_NBYTES, Spool

_HEAD_NBYTES = 64 << 10


def _range(offset: int, nbytes: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + nbytes - 1}"}


class HttpSource:
    def __init__(self, url: str, route: Route, workers: Workers) -> None:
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
    async def open(cls, url: str, route: Route, workers: Workers) -> AsyncIterator["HttpSource"]:
        async with aclosing(cls(url, route, workers)) as source:
            await source._probe()
            yield source

    async def _probe(self) -> None:
        # A ranged GET, as signed URLs refuse HEAD; and every format starts by reading this.
        async with self._route.get(_range(0, _HEAD_NBYTES)) as reply:
            if reply.status == 206 and not content_coding(reply):
                part = Part.of(reply, offset=0, nbytes=_HEAD_NBYTES)
                if part.total is not None:
                    self._pin(reply)
                    self.size = part.total
                    self._head = memoryview(bytearray(part.nbytes))
                    await _without_resuming(reply, self._head, exactly=True)
                    return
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
            raise refusal(reply)
        self._pin(reply)
        self._spool = await self._download(reply)
        self.size = self._spool.size

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        if offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
            return
        done = 0
        try:
            while done < len(buffer) and not self._spool:
                done += await self._read_some(buffer[done:], offset + done)
        except TransportError as error:
            error.nbytes_done += done
            raise
        if self._spool and done < len(buffer):
            self._check_size(self._spool.size)
            await self._spool.read_into(buffer[done:], offset=offset + done)

    async def _read_some(self, buffer: memoryview, offset: int) -> int:
        headers = _range(offset, len(buffer)) | self._validators.conditions()
        async with self._route.get(headers) as reply:
            if reply.status not in (200, 206):
                error = refusal(reply)
                if isinstance(error, NotFoundError) or reply.status == 416:
                    raise SourceChangedError("the object was removed or cut while being read")
                raise error
            self._validators.check(reply)
            if reply.status == 206:
                if content_coding(reply):
                    raise TransportError("the server compressed one range but not another")
                part = Part.of(reply, offset=offset, nbytes=len(buffer))
                self._check_size(part.total)
                await _receive(reply, buffer[: part.nbytes])
                return part.nbytes
            if not self._spool and not self._downloading.locked():
                async with self._downloading:
                    self._spool = await self._download(reply)
        async with self._downloading:  # another read may be fetching the whole body
            return 0

    def _check_size(self, size: int | None) -> None:
        if size not in (None, self.size):
            raise SourceChangedError(f"the object's size changed from {self.size:,} to {size:,}")

    async def _download(self, reply: Reply) -> Spool:
        spool = Spool(self._workers)
        try:
            inflater = _Inflater(spool, coding) if (coding := content_coding(reply)) else None
            piece = memoryview(bytearray(PIECE_NBYTES))
            while nbytes := await _without_resuming(reply, piece):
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


async def _receive(reply: Reply, buffer: memoryview) -> None:
    nbytes = await reply.read_into(buffer)
    if nbytes < len(buffer):
        raise TransportError("the body ended early", retryable=True, nbytes_done=nbytes)
    # Reading on takes in a chunked body's end mark, which frees the connection.
    if await _without_resuming(reply, memoryview(bytearray(1))):
        raise TransportError("the server sent more than its Content-Range says")


async def _without_resuming(reply: Reply, buffer: memoryview, *, exactly: bool = False) -> int:
    """Read into a buffer that is not the caller's, so a failure leaves nothing to resume."""
    try:
        if not exactly:
            return await reply.read_into(buffer)
        await _receive(reply, buffer)
        return len(buffer)
    except TransportError as error:
        error.nbytes_done = 0
        raise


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
