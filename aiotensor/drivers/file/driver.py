"""Local files: paths and file:// URLs.

A load holds a descriptor, so a file that is replaced meanwhile is read whole as it was, and one
that is written in place is noticed. A save goes to a temporary file beside the destination, and
one rename or link publishes it.
"""

import asyncio
import os
import secrets
import stat
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiofiles
import aiofiles.os

from aiotensor.core.checks import check_flags
from aiotensor.core.errors import (
    NotFoundError,
    SourceChangedError,
    TransportError,
    translate_os_errors,
)
from aiotensor.core.fileio import is_cached, read_exactly, start_write_back, write_all
from aiotensor.core.tasks import cancel_and_wait, run_shielded
from aiotensor.core.threads import FairSemaphore, ThreadPool, available_cores
from aiotensor.core.urls import scheme_of
from aiotensor.drivers.base import IsFolderError, Step, SteppingSource
from aiotensor.drivers.file import direct_io
from aiotensor.drivers.file.replace import mode_to_keep, publish, sync_folder, version_of

_WRITE_BACK_NBYTES = 16 << 20
_TAKING_TURNS_NBYTES = 1 << 20
_LOCK_SECONDS = 30


def path_of(url: str) -> str:
    if scheme_of(url) != "file":
        return url
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost"):
        raise ValueError("a file:// URL needs three slashes, as in file:///data/model.aiot")
    if "?" in url or "#" in url:
        raise ValueError("in a file:// URL, write ? as %3F and # as %23")
    return unquote(parts.path, errors="surrogateescape")


class FileSource(SteppingSource):
    def __init__(
        self, fd: int, status: os.stat_result, workers: ThreadPool, turns: FairSemaphore
    ) -> None:
        self.size = status.st_size
        self.version = version_of(status)
        self.fd = fd
        self.may_bypass_cache = direct_io.can_pay(status)
        self._workers = workers
        self._turns = turns

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        await self.read_in_steps([Step(buffer, offset, on_filled)])

    async def read_in_steps(self, steps: Sequence[Step]) -> None:
        await self._workers.run(self._read, steps)

    def _read(self, steps: Sequence[Step]) -> None:
        start, stop = steps[0].offset, steps[-1].offset + len(steps[-1].buffer)
        way = direct_io.reader(self.fd, start, stop, allowed=self.may_bypass_cache)
        with translate_os_errors(), way as direct, self._turn(start, stop, bool(direct)):
            read = direct or partial(read_exactly, self.fd)
            for buffer, offset, on_filled in steps:
                read(buffer, offset)
                # A write stamps the file before it copies, so checking afterwards misses none.
                if version_of(os.fstat(self.fd)) != self.version:
                    raise SourceChangedError("the file was written to while it was being read")
                if on_filled:
                    on_filled()

    def _turn(self, start: int, stop: int, is_direct: bool) -> AbstractContextManager[None]:
        """A disk needs many threads. From the cache, more than one a core only stall the loop."""
        is_long = stop - start >= _TAKING_TURNS_NBYTES
        if is_long and not is_direct and is_cached(self.fd, stop - 1):
            return self._turns.held(self.fd)
        return nullcontext()


class FileDriver:
    is_local = True
    request_nbytes = 16 << 20

    def __init__(self, *, timeout: float | None = None, direct_io: bool = True) -> None:
        """`timeout` is accepted as everywhere, but a system call cannot be given one."""
        check_flags(direct_io=direct_io)
        self._direct_io = direct_io
        cores = available_cores()
        self.concurrency = min(max(4, cores), 32)
        self._turns = FairSemaphore(cores)
        self._workers = ThreadPool("file", 2 * self.concurrency)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[FileSource]:
        path = path_of(url)
        async with AsyncExitStack() as cleanup:
            try:
                # Without O_NONBLOCK, opening a pipe would wait for its writer.
                fd = await self._open(cleanup, path, os.O_RDONLY | os.O_NONBLOCK)
            except TransportError as error:
                if isinstance(error.__cause__, IsADirectoryError):
                    raise IsFolderError() from None
                raise
            status = await self._workers.run(os.fstat, fd)
            if not stat.S_ISREG(status.st_mode):
                raise NotFoundError("not a regular file; open it and pass the file object")
            source = FileSource(fd, status, self._workers, self._turns)
            source.may_bypass_cache &= self._direct_io
            yield source

    async def _open(self, cleanup: AsyncExitStack, path: str, flags: int) -> int:
        async def open_and_register() -> int:
            file = await aiofiles.open(
                path,
                "rb",
                buffering=0,
                opener=lambda path, _: os.open(path, flags, 0o666),
                executor=self._workers,
            )
            cleanup.push_async_callback(lambda: run_shielded(file.close()))
            return file.fileno()

        with translate_os_errors():
            return await run_shielded(open_and_register())

    def sibling(self, url: str, name: str) -> str:
        # Links stay unresolved: in a hub cache, shards are neighbours only as links.
        return os.path.join(os.path.dirname(path_of(url)), name)

    async def is_within_folder(self, url: str, name: str) -> bool:
        return await self._workers.run(_is_within_folder, path_of(url), name)

    async def list_folder(self, url: str) -> dict[str, str]:
        folder = path_of(url)
        with translate_os_errors():
            names = await self._workers.run(os.listdir, folder)
        return {name: os.path.join(folder, name) for name in names}

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        size: int | None = None,
        overwrite: bool = True,
        if_version: str | None = None,
        durable: bool = True,
    ) -> None:
        if url.endswith("/"):
            raise ValueError("a path to save to must name a file, not a folder")
        run = self._workers.run
        with translate_os_errors():
            # As a plain write would, go through a symbolic link and keep the file's mode.
            path = await run(os.path.realpath, path_of(url))
            mode = await run(mode_to_keep, path, overwrite)
            temporary = os.path.join(os.path.dirname(path), f".aiotensor-{secrets.token_hex(8)}")
            async with AsyncExitStack() as cleanup:
                cleanup.push_async_callback(lambda: run_shielded(self._discard(temporary)))
                fd = await self._open(cleanup, temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                if mode is not None:
                    await run(os.fchmod, fd, mode)
                await self._fill(fd, chunks, durable)
                await self._publish(temporary, path, overwrite, if_version)
                if durable:
                    await run(sync_folder, path)

    async def _publish(
        self, temporary: str, path: str, overwrite: bool, if_version: str | None
    ) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not await self._workers.run(publish, temporary, path, overwrite, if_version):
            if time.monotonic() > deadline:
                raise TransportError("another program keeps the file locked")
            await asyncio.sleep(0.005)

    async def _fill(self, fd: int, chunks: AsyncIterable[memoryview], durable: bool) -> None:
        end = flushed = 0
        flushing: list[asyncio.Task[None]] = []
        try:
            async for chunk in chunks:
                data = memoryview(chunk).cast("B")
                await self._workers.run(write_all, fd, data, end)
                end += len(data)
                # The disk works while we do, and leaves little for the fsync.
                due = end - end % _WRITE_BACK_NBYTES
                if durable and due > flushed and all(task.done() for task in flushing):
                    flush = self._workers.run(start_write_back, fd, flushed, due - flushed)
                    flushing, flushed = [asyncio.create_task(flush)], due
        finally:
            await cancel_and_wait(flushing)
        if durable:
            await self._workers.run(os.fsync, fd)

    async def _discard(self, path: str) -> None:
        with suppress(OSError):
            await aiofiles.os.remove(path, executor=self._workers)

    async def delete(self, url: str) -> None:
        with translate_os_errors():
            await run_shielded(aiofiles.os.remove(path_of(url), executor=self._workers))

    async def aclose(self) -> None:
        self._workers.shutdown()


def _is_within_folder(path: str, name: str) -> bool:
    """In a hub cache the file itself is a link, and its neighbours lead to where it does."""
    target = Path(path).parent.joinpath(name).resolve()
    folders = (Path(path).parent.resolve(), Path(path).resolve().parent)
    return any(target.is_relative_to(folder) for folder in folders)
