"""The caller's own binary file object, as a store of one object. It is never closed."""

import io
import threading
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import IO

from aiotensor.core.errors import FormatError, SourceChangedError, TransportError
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.base import Source
from aiotensor.drivers.spool import PIECE_NBYTES, Spool


def _is_seekable(file: IO[bytes]) -> bool:
    return hasattr(file, "seekable") and file.seekable()


class _SeekableSource:
    version = None

    def __init__(self, file: IO[bytes], workers: ThreadPool) -> None:
        self._file = file
        self._workers = workers
        self._turn = threading.Lock()
        self.position = file.tell()
        file.seek(0, io.SEEK_END)
        end = file.tell()
        # At its end there is nothing to read, so the caller means what was just saved.
        self._start = 0 if self.position == end else self.position
        self.size = max(0, end - self._start)

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        await self._workers.run(self._read, buffer, offset)

    def _read(self, buffer: memoryview, offset: int) -> None:
        with self._turn:
            self._file.seek(self._start + offset)
            while buffer:
                data = self._file.read(min(len(buffer), PIECE_NBYTES))
                if not data:
                    raise SourceChangedError("the file became shorter while it was being read")
                buffer[: len(data)] = data
                buffer = buffer[len(data) :]


class FileObjectDriver:
    has_folders = False
    request_nbytes = 4 << 20
    concurrency = 1  # there is one position, and compressed streams seek backwards slowly

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._workers = ThreadPool("fileobj", 1)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[Source]:
        if hasattr(self._file, "readable") and not self._file.readable():
            raise ValueError("the file object is not open for reading")
        if _is_seekable(self._file):
            source = await self._workers.run(_SeekableSource, self._file, self._workers)
            try:
                yield source
            finally:
                await self._workers.run_shielded(self._file.seek, source.position)
        else:
            async with aclosing(Spool(self._workers)) as spool:
                while data := await self._workers.run(self._file.read, PIECE_NBYTES):
                    await self._workers.run(spool.append, data)
                yield spool

    def sibling(self, url: str, name: str) -> str:
        raise FormatError("the checkpoint has several files; pass its path, not a file object")

    async def write(
        self, url: str, chunks: AsyncIterable[memoryview], *, overwrite: bool, **_: object
    ) -> None:
        if not overwrite:
            raise ValueError("overwrite=False cannot be honoured for a file object")
        start = await self._workers.run(self._appending_at)
        try:
            async for chunk in chunks:
                await self._workers.run(self._write, chunk)
            if hasattr(self._file, "flush"):
                await self._workers.run(self._file.flush)
        except BaseException:
            if start is not None:
                await self._workers.run_shielded(self._cut_back, start)
            raise

    def _appending_at(self) -> int | None:
        """The position, which must be the end: only then can a failed save be taken back."""
        if hasattr(self._file, "writable") and not self._file.writable():
            raise ValueError("the file object is not open for writing")
        position, end = self._position_and_end() or (None, None)
        if position != end:
            raise ValueError("the file object is not at its end; truncate it, or seek there")
        return position

    def _position_and_end(self) -> tuple[int, int] | None:
        with suppress(OSError, ValueError):  # a gzip writer calls itself seekable
            if _is_seekable(self._file):
                position = self._file.tell()
                end = self._file.seek(0, io.SEEK_END)
                self._file.seek(position)
                return position, end
        return None

    def _cut_back(self, start: int) -> None:
        with suppress(OSError, ValueError):
            self._file.truncate(start)
            self._file.seek(start)

    def _write(self, chunk: memoryview) -> None:
        while chunk:
            # A copy, since an object may keep what it is given.
            piece = bytes(chunk[:PIECE_NBYTES])
            written: int | None = self._file.write(piece)
            if not written and isinstance(self._file, io.RawIOBase):
                raise TransportError("the file object is non-blocking and takes no more")
            chunk = chunk[len(piece) if written is None else written :]

    async def aclose(self) -> None:
        self._workers.shutdown()
