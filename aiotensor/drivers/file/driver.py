"""The driver for local paths and file:// URLs.

A load keeps the file open. If the file is replaced during the load, the load still reads all of
the old file. If the file is modified in place, the load raises `SourceChangedError`.

A save writes a temporary file beside the destination, and publishes it with one rename or link.
"""

import asyncio
import os
import re
import stat
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiofiles.os

from aiotensor.core.checks import check_flags, checked_count
from aiotensor.core.errors import (
    NotFoundError,
    SourceChangedError,
    TransportError,
    translate_os_errors,
)
from aiotensor.core.fileio import read_exactly, start_write_back, write_buffers
from aiotensor.core.tasks import cancel_and_wait, run_shielded
from aiotensor.core.threads import ThreadPool, overlapping_threads
from aiotensor.core.urls import scheme_of
from aiotensor.drivers import liveness
from aiotensor.drivers.base import (
    Buffers,
    IsFolderError,
    StagingDriver,
    StatDriver,
    ThreadedSource,
    as_list,
)
from aiotensor.drivers.commit import track
from aiotensor.drivers.file import direct_io
from aiotensor.drivers.file.replace import Replacement, remove_abandoned, version_of

_WRITE_BACK_NBYTES = 16 << 20  # a durable save starts flushing in multiples of this size
_LOCK_TIMEOUT_SECONDS = 30


def local_path(url: str) -> str:
    """Convert a file:// URL to a path. Any other string is returned unchanged."""
    if scheme_of(url) != "file":
        return url
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost"):
        raise ValueError("a file:// URL needs three slashes, as in file:///data/model.aiot")
    if "?" in url or "#" in url:
        raise ValueError("in a file:// URL, write ? as %3F and # as %23")
    return unquote(parts.path, errors="surrogateescape")


class FileSource(ThreadedSource):
    """An open regular file. `FileDriver.open` owns the descriptor, and closes it.

    Set `may_bypass_cache` to False to send every read through the page cache.
    """

    def __init__(self, fd: int, status: os.stat_result, workers: ThreadPool) -> None:
        self.size = status.st_size
        self.version = version_of(status)
        self.fd = fd
        self.may_bypass_cache = direct_io.is_supported(status)
        self._workers = workers

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        await self._workers.run(self._read, buffer, offset, on_filled)

    def _read(self, buffer: memoryview, offset: int, on_filled: Callable[[], None] | None) -> None:
        stop = offset + len(buffer)
        with (
            translate_os_errors(),
            direct_io.reader(self.fd, offset, stop, allowed=self.may_bypass_cache) as read_direct,
        ):
            (read_direct or partial(read_exactly, self.fd))(buffer, offset)
            # The kernel updates the modification time before it copies a write's bytes, so a check
            # after the read notices any write that the read saw.
            if version_of(os.fstat(self.fd)) != self.version:
                raise SourceChangedError("the file was written to while it was being read")
        if on_filled:
            on_filled()


class FileDriver(StatDriver, StagingDriver):
    """Reads and writes local files, making the blocking calls in its own workers."""

    is_local = True
    takes_lists = True
    fences_commits = True  # a write waits for its rename, which needs the temporary file
    request_nbytes = 8 << 20

    def __init__(
        self,
        *,
        timeout: float | None = None,
        direct_io: bool = True,
        concurrency: int | None = None,
    ) -> None:
        """Take the storage options.

        Args:
            timeout: Ignored, because a system call cannot time out. It is accepted because the
                other built-in drivers take it.
            direct_io: Whether large reads of uncached data may bypass the page cache.
            concurrency: The most reads that one call has in flight.
        """
        check_flags(direct_io=direct_io)
        self._direct_io = direct_io
        self.concurrency = checked_count(
            "concurrency", overlapping_threads() if concurrency is None else concurrency
        )
        self._workers = ThreadPool("file", 2 * self.concurrency, shared=True)
        self._proven: set[tuple[str, str]] = set()  # see `Replacement.create`

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[FileSource]:
        path = local_path(url)
        opened: list[int] = []  # filled by the worker, as a cancellation discards return values
        try:
            with translate_os_errors():
                status = await self._workers.run(_open_for_reading, path, opened)
            source = FileSource(opened[0], status, self._workers)
            source.may_bypass_cache &= self._direct_io
            yield source
        finally:
            if opened:
                with suppress(OSError):  # a file that was only read has nothing to lose
                    await self._workers.run_shielded(os.close, opened[0])

    async def stat(self, url: str) -> tuple[int, str | None]:
        # Opening has effects: it wakes a pipe's writer, and closing drops the process's locks.
        path = local_path(url)
        with translate_os_errors():
            if not await self._workers.run(os.path.isfile, path):
                raise NotFoundError("not a regular file")
            status = await self._workers.run(os.stat, path)
        return status.st_size, version_of(status)

    def sibling(self, url: str, name: str) -> str:
        # Do not resolve links. In a Hugging Face cache, only the links have the shards' names.
        return os.path.join(os.path.dirname(local_path(url)), name)

    async def is_within_folder(self, url: str, name: str) -> bool:
        return await self._workers.run(_is_within_folder, local_path(url), name)

    async def list_folder(self, url: str) -> dict[str, str]:
        folder = local_path(url)
        with translate_os_errors():
            names = await self._workers.run(os.listdir, folder or os.curdir)
        return {name: os.path.join(folder, name) for name in names}

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[Buffers],
        *,
        size: int | None = None,
        overwrite: bool = True,
        if_version: str | None = None,
        durable: bool = True,
    ) -> None:
        if url.endswith("/"):
            raise ValueError("a path to save to must name a file, not a folder")
        run = self._workers.run
        file = Replacement(track(url), overwrite, if_version)
        try:
            with translate_os_errors():
                await run(file.create, local_path(url), self._proven)
                async with liveness.renewing(partial(run, file.renew)):
                    await self._write_contents(file.fd, chunks, durable)
                    await run(file.close, durable)
                await self._publish(file)
                if durable:
                    await run(file.sync_folder)
        finally:
            if file.has_leftovers:
                await self._workers.run_shielded(file.discard)

    async def _publish(self, file: Replacement) -> None:
        """Publish, polling while the destination is locked so that the wait can be cancelled."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while not await self._workers.run(file.publish):
            if time.monotonic() > deadline:
                raise TransportError("another program keeps the file locked")
            await asyncio.sleep(0.005)

    async def _write_contents(self, fd: int, chunks: AsyncIterable[Buffers], durable: bool) -> None:
        end = flushed = 0
        flushing: list[asyncio.Task[None]] = []  # the latest write-back, if any
        try:
            async for chunk in chunks:
                buffers = as_list(chunk)
                await self._workers.run(write_buffers, fd, buffers, end)
                end += sum(map(len, buffers))
                # Start the write-back early, so that the final fsync has little left to do.
                flush_end = end - end % _WRITE_BACK_NBYTES
                if durable and flush_end > flushed and all(task.done() for task in flushing):
                    flush = self._workers.run(start_write_back, fd, flushed, flush_end - flushed)
                    flushing, flushed = [asyncio.create_task(flush)], flush_end
        finally:
            await cancel_and_wait(flushing)

    async def remove_unfinished(self, url: str, dead_urls: Sequence[str]) -> None:
        await self._workers.run(remove_abandoned, local_path(url))

    async def delete(self, url: str) -> None:
        with translate_os_errors():
            await run_shielded(aiofiles.os.remove(local_path(url), executor=self._workers))

    async def aclose(self) -> None:
        self._workers.shutdown()


def _open_for_reading(path: str, opened: list[int]) -> os.stat_result:
    """Open a regular file, add its descriptor to `opened`, and return its status."""
    # Without O_NONBLOCK, opening a pipe would wait for its writer.
    opened.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    status = os.fstat(opened[0])
    if stat.S_ISDIR(status.st_mode):
        raise IsFolderError()
    if not stat.S_ISREG(status.st_mode):
        raise NotFoundError("not a regular file; open it and pass the file object")
    return status


def _is_within_folder(path: str, name: str) -> bool:
    """Return whether `name` resolves into the folder of `path`, or of the file that it links to.

    In a Hugging Face cache, `path` and its neighbours are links to blobs, which are allowed too.
    """
    resolved = Path(path).parent.joinpath(name).resolve()
    folders = [Path(path).parent.resolve(), Path(path).resolve().parent]
    folders += [blobs for folder in folders for blobs in _hub_blob_folders(folder)]
    return any(resolved.is_relative_to(folder) for folder in folders)


def _hub_blob_folders(folder: Path) -> list[Path]:
    """If `folder` is in a Hugging Face cache, return the folders where its files' blobs can be.

    A blob is in `<cache>/<repository>/blobs`, or in `<cache>/blobs/<2 hexadecimal digits>`.
    """
    if folder.parent.name == "blobs" and re.fullmatch("[0-9a-f]{2}", folder.name):
        return [folder.parent]
    for repository in folder.parents:
        if repository.name.startswith(("models--", "datasets--", "spaces--")):
            return [repository / "blobs", repository.parent / "blobs"]
    return []
