"""Reads one version of an object over HTTP.

Opening requests the object's first 64 KiB. The response tells the size and the version, and shows
whether the server supports ranges. If it does, each read is a range request that is pinned to that
version. Otherwise the whole object is downloaded once into a temporary file (a `Spool`), which
serves the reads. A server that stops honouring ranges later is handled in the same way.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial

from aiotensor.core.errors import SourceChangedError, TransportError
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.base import ThreadedSource
from aiotensor.drivers.http.response import (
    BodySink,
    ContentRange,
    Response,
    Validators,
    content_coding,
    error_for_status,
    is_partial,
    without_resuming,
)
from aiotensor.drivers.http.route import Route
from aiotensor.drivers.spool import COPY_NBYTES, Spool

_PROBE_NBYTES = 64 << 10


def _range_header(offset: int, nbytes: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + nbytes - 1}"}


class HttpSource(ThreadedSource):
    """An open object. The HTTP, S3 and hub drivers all use it, each with its own `Route`."""

    def __init__(self, url: str, route: Route, workers: ThreadPool) -> None:
        self.url = url
        self.size = 0
        self.version: str | None = None
        self._route = route
        self._workers = workers
        self._validators = Validators(None, None)
        self._first_bytes = memoryview(b"")
        """The object's first bytes, kept from the request that opened it."""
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
        """Learn the size and the version. Keep the first bytes, or download the whole object."""

        def buffer_for(response: Response) -> memoryview | None:
            if not is_partial(response) or content_coding(response):
                return None
            content_range = ContentRange.from_response(response, offset=0, nbytes=_PROBE_NBYTES)
            if content_range.total is None:
                return None
            self.size, self._first_bytes = (
                content_range.total,
                memoryview(bytearray(content_range.nbytes)),
            )
            return self._first_bytes

        # A URL that is signed for GET refuses HEAD, and every format starts by reading these bytes.
        async with self._route.get(
            _range_header(0, _PROBE_NBYTES), BodySink(buffer_for)
        ) as response:
            if self._first_bytes:
                self._pin(response)
                return
            if not is_partial(response) and response.status != 416:
                await self._open_whole(response)
                return
        # The object is empty, stored compressed or of unknown size, so ranges cannot be used.
        async with self._route.get({}) as response:
            has_total = not response.headers.get("content-range", "").endswith("*")
            if is_partial(response) and has_total:
                raise TransportError("the server sent only a range when asked for the whole object")
            await self._open_whole(response)

    def _pin(self, response: Response) -> None:
        """Record the version that every later response must match."""
        self._validators = Validators.from_response(response)
        self.version = self._validators.strong_etag

    async def _open_whole(self, response: Response) -> None:
        if response.status != 200:
            raise error_for_status(response)
        self._pin(response)
        self._spool = await self._download(response)
        self.size = self._spool.size

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        if offset + len(buffer) <= len(self._first_bytes):
            buffer[:] = self._first_bytes[offset : offset + len(buffer)]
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
        """Send one range request, and return how many leading bytes of `buffer` it filled.

        Returns 0 if the server ignored the range. The object is then downloaded into the spool, and
        the caller must look there before it sends another request.
        """

        def on_body_received(nbytes: int) -> None:
            if on_filled and nbytes == len(buffer):
                on_filled()

        sink = BodySink(partial(self._buffer_for, buffer, offset), on_body_received)
        headers = _range_header(offset, len(buffer)) | self._validators.conditions()
        async with self._route.get(headers, sink) as response:
            if sink.nbytes:
                return sink.nbytes
            if response.status in (404, 410, 416):
                raise SourceChangedError("the object was removed or cut while being read")
            if response.status != 200:
                raise error_for_status(response)
            self._validators.check(response)
            if not self._spool and not self._downloading.locked():
                async with self._downloading:
                    self._spool = await self._download(response)
        async with self._downloading:  # another read may be fetching the whole body
            return 0

    def _buffer_for(self, buffer: memoryview, offset: int, response: Response) -> memoryview | None:
        """Check the response to a range request, and return the slice that its body fills."""
        if not is_partial(response):
            return None
        self._validators.check(response)
        if content_coding(response):
            raise TransportError("the server compressed one range but not another")
        content_range = ContentRange.from_response(response, offset=offset, nbytes=len(buffer))
        self._check_size(content_range.total)
        return buffer[: content_range.nbytes]

    def _check_size(self, size: int | None) -> None:
        if size not in (None, self.size):
            raise SourceChangedError(f"the object's size changed from {self.size:,} to {size:,}")

    async def _download(self, response: Response) -> Spool:
        """Copy a whole body into a new spool, decompressing it if necessary."""
        spool = Spool(self._workers)
        try:
            coding = content_coding(response)
            decompressor = _Decompressor(spool, coding) if coding else None
            append = decompressor.append if decompressor else spool.append
            scratch = memoryview(bytearray(COPY_NBYTES))
            with without_resuming():
                while nbytes := await response.read_into(scratch):
                    await self._workers.run(append, scratch[:nbytes])
            if decompressor and not decompressor.has_ended:
                raise TransportError("the compressed body is cut short", retryable=True)
        except BaseException:
            await spool.aclose()
            raise
        return spool

    async def aclose(self) -> None:
        if self._spool:
            await self._spool.aclose()


class _Decompressor:
    """Decompresses a gzip or deflate body into a spool. `append` runs in a worker thread."""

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
            while decompressed := self._stream.decompress(data, COPY_NBYTES):
                self._spool.append(decompressed)
                data = self._stream.unconsumed_tail
        except zlib.error:
            raise TransportError("the compressed body is damaged", retryable=True) from None
