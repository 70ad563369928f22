"""The driver for a binary file object that the caller passes in place of a URL.

The file object acts as a store that holds a single object. The caller owns it, so the driver never
closes it. Reads and writes may block, so they run in the driver's one worker.
"""

import io
import threading
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import IO

from aiotensor.core.errors import FormatError, SourceChangedError, TransportError
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.base import Source
from aiotensor.drivers.spool import COPY_NBYTES, Spool


def _is_seekable(file: IO[bytes]) -> bool:
    return hasattr(file, "seekable") and file.seekable()


class _SeekableSource:
    """The bytes from a file object's current position to its end. The constructor blocks."""

    version = None

    def __init__(self, file: IO[bytes], workers: ThreadPool) -> None:
        self._file = file
        self._workers = workers
        self._position_lock = threading.Lock()
        self.original_position = file.tell()
        file.seek(0, io.SEEK_END)
        end = file.tell()
        # A file that is at its end has nothing left to read. The caller has presumably just saved
        # to it, so read it from the beginning.
        self._start = 0 if self.original_position == end else self.original_position
        self.size = max(0, end - self._start)

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        await self._workers.run(self._read, buffer, offset)

    def _read(self, buffer: memoryview, offset: int) -> None:
        with self._position_lock:
            self._file.seek(self._start + offset)
            while buffer:
                data = self._file.read(min(len(buffer), COPY_NBYTES))
                if not data:
                    raise SourceChangedError("the file became shorter while it was being read")
                buffer[: len(data)] = data
                buffer = buffer[len(data) :]


class FileObjectDriver:
    """Reads or writes one file object. The `url` arguments are ignored."""

    has_folders = False
    request_nbytes = 4 << 20
    concurrency = 1  # a file has one position, and a compressed stream seeks backwards slowly

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._workers = ThreadPool("fileobj", 1)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[Source]:
        """Read a seekable file directly, and restore its position afterwards.

        Any other file is first copied to a temporary file.
        """
        if hasattr(self._file, "readable") and not self._file.readable():
            raise ValueError("the file object is not open for reading")
        if _is_seekable(self._file):
            source = await self._workers.run(_SeekableSource, self._file, self._workers)
            try:
                yield source
            finally:
                await self._workers.run_shielded(self._file.seek, source.original_position)
        else:
            async with aclosing(Spool(self._workers)) as spool:
                while data := await self._workers.run(self._file.read, COPY_NBYTES):
                    await self._workers.run(spool.append, data)
                yield spool

    def sibling(self, url: str, name: str) -> str:
        raise FormatError("the checkpoint has several files; pass its path, not a file object")

    async def write(
        self, url: str, chunks: AsyncIterable[memoryview], *, overwrite: bool, **_: object
    ) -> None:
        """Append to the file. After a failure, truncate it to its old length if possible."""
        if not overwrite:
            raise ValueError("overwrite=False cannot be honoured for a file object")
        start = await self._workers.run(self._start_position)
        try:
            async for chunk in chunks:
                await self._workers.run(self._write, chunk)
            if hasattr(self._file, "flush"):
                await self._workers.run(self._file.flush)
        except BaseException:
            if start is not None:
                await self._workers.run_shielded(self._roll_back, start)
            raise

    def _start_position(self) -> int | None:
        """Return the position at which the save will start, or None if the file cannot seek.

        The position must be the end of the file, because truncating cannot restore bytes that a
        failed save has overwritten.
        """
        if hasattr(self._file, "writable") and not self._file.writable():
            raise ValueError("the file object is not open for writing")
        position_and_end = self._position_and_end()
        if position_and_end is None:
            return None
        position, end = position_and_end
        if position != end:
            raise ValueError("the file object is not at its end; truncate it, or seek there")
        return position

    def _position_and_end(self) -> tuple[int, int] | None:
        with suppress(OSError, ValueError):  # a gzip writer claims to be seekable, but is not
            if _is_seekable(self._file):
                position = self._file.tell()
                end = self._file.seek(0, io.SEEK_END)
                self._file.seek(position)
                return position, end
        return None

    def _roll_back(self, start: int) -> None:
        with suppress(OSError, ValueError):
            self._file.truncate(start)
            self._file.seek(start)

    def _write(self, chunk: memoryview) -> None:
        while chunk:
            # Pass a copy, because the file object may keep a reference and the buffer is reused.
            data = bytes(chunk[:COPY_NBYTES])
            written: int | None = self._file.write(data)
            if not written and isinstance(self._file, io.RawIOBase):
                raise TransportError("the file object is non-blocking and takes no more")
            if written is None:  # some file-like objects write everything and return nothing
                written = len(data)
            chunk = chunk[written:]

    async def aclose(self) -> None:
        self._workers.shutdown()
