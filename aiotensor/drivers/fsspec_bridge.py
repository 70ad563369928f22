"""The fallback driver, for any scheme that fsspec knows and no other driver serves.

It runs fsspec's blocking calls in workers. fsspec cannot pin a version of an object, so the driver
checks after every read that the object's size and version are unchanged.

A call to fsspec cannot be interrupted. A cancelled caller waits a moment for it, and then leaves it
running. So fsspec never gets one of the caller's buffers, only copies.

fsspec chains URLs with `::`, as in `zip://model.aiot::file:///bundle.zip`. The first URL of a chain
names the object, and the others name the containers around it.
"""

import asyncio
import posixpath
import re
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    NotFoundError,
    SourceChangedError,
    TransportError,
    translate_os_errors,
)
from aiotensor.core.threads import ThreadPool
from aiotensor.core.warnings import worker_context
from aiotensor.drivers import liveness
from aiotensor.drivers.base import IsFolderError, StagingDriver
from aiotensor.drivers.commit import (
    DRIVER_CLEAN_UP_SECONDS,
    Commit,
    State,
    clean_up,
    finish_request,
    track,
)

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The fields of `info()` that make up a version. Each file system has its own names for an object's
# identifier and modification time. fsspec's `ukey` is unsuitable because it hashes every field,
# including the access time.
_IDENTIFIER_FIELDS = ("generation", "etag", "ino")
_TIME_FIELDS = ("mtime", "lastmodified", "last_modified", "updated", "modificationtime", "modify")
_TEMPORARY_NAME = re.compile(rf".*\.aiotensor-(?P<writer>{liveness.WRITER_ID})")


def has_scheme(scheme: str) -> bool:
    """Return whether fsspec knows the scheme, even if the package for it is not installed."""
    return scheme in fsspec.available_protocols() or scheme in fsspec.registry


def _call_translating_errors(call: Callable[[*Args], T], *args: *Args) -> T:
    """Return `call(*args)`, and translate the file system's errors to aiotensor's.

    The original error is neither quoted nor chained, because its message may hold a signed URL.
    """
    try:
        return call(*args)
    except (AiotensorError, ImportError, TypeError):
        raise
    except Exception as error:
        error_class = type(error) if type(error).__module__ == "builtins" else OSError
        error_number = error.errno if isinstance(error, OSError) else None
        cause = f"the file system raised {type(error).__name__}"
    # Raise outside the `except` block, so that the original error does not become the context.
    if not issubclass(error_class, OSError):
        raise TransportError(cause)
    with translate_os_errors():
        raise error_class(error_number, cause)


async def _run(workers: ThreadPool, call: Callable[[], T]) -> T:
    """Run `call` in a worker. Unlike with `ThreadPool.run`, it may outlive a cancellation."""
    job = workers.submit(worker_context().run, _call_translating_errors, call)
    return await finish_request(asyncio.wrap_future(job))


class _FsspecObject:
    """The file system and path that a URL refers to. It is a `Source` once `pin` has run.

    The constructor and the synchronous methods are blocking, so they must run in a worker.
    """

    def __init__(
        self, url: str, options: dict[str, Any], workers: ThreadPool, serial_worker: ThreadPool
    ) -> None:
        self.filesystem, self.path = fsspec.core.url_to_fs(url, **options)
        self.size = 0
        self.version: str | None = None
        # An archive has one file position and FTP has one connection, so concurrent threads would
        # receive each other's bytes.
        is_thread_safe = self.filesystem.async_impl or isinstance(self.filesystem, LocalFileSystem)
        self.copiers = workers
        self.workers = workers if is_thread_safe else serial_worker

    async def run(self, call: Callable[[*Args], T], *args: *Args) -> T:
        """Run a blocking call in a worker that is safe for this file system."""
        return await _run(self.workers, partial(call, *args))

    def _size_and_version(self) -> tuple[int, str | None]:
        self.filesystem.invalidate_cache(posixpath.dirname(self.path))
        info = {name.lower(): value for name, value in self.filesystem.info(self.path).items()}
        if info["type"] == "directory":
            raise IsFolderError()
        if info.get("size") is None:
            raise TransportError("the file system does not tell the object's size")
        fields = [
            str(info[name]) for name in (*_IDENTIFIER_FIELDS, *_TIME_FIELDS) if info.get(name)
        ]
        version = "-".join([str(info["size"]), *fields]) if fields else None
        return info["size"], version

    def pin(self) -> None:
        """Record the size and version that every read must find."""
        self.size, self.version = self._size_and_version()

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        data = await self.run(self._read, offset, len(buffer))
        await self.copiers.run(buffer.__setitem__, slice(None), data)

    def _read(self, offset: int, nbytes: int) -> bytes:
        try:
            data: bytes = self.filesystem.cat_file(self.path, start=offset, end=offset + nbytes)
            is_unchanged = self._size_and_version() == (self.size, self.version)
        except FileNotFoundError:
            is_unchanged = False
        if not is_unchanged:
            raise SourceChangedError("the object was replaced while it was being read")
        if len(data) != nbytes:
            raise TransportError("the file system returned another length than was asked for")
        return data

    def list_names(self) -> list[str]:
        self.filesystem.invalidate_cache(self.path)
        return [posixpath.basename(path) for path in self.filesystem.ls(self.path, detail=False)]

    def remove_abandoned(self) -> None:
        """Remove the temporary objects that ended writers left beside this object."""
        folder = self.filesystem._parent(self.path)
        self.filesystem.invalidate_cache(folder)
        for path in self.filesystem.ls(folder, detail=False):
            # Nothing renews a temporary object, so only a writer on this machine is seen to end.
            match = _TEMPORARY_NAME.fullmatch(path)
            if match and liveness.has_ended(match["writer"], time.time()):
                with suppress(OSError):
                    self.filesystem.rm_file(path)


class _Upload:
    """A write to a temporary name, which is renamed once it is complete. Every method blocks.

    The temporary name is needed because some file systems expose an object while it is written.
    The rename is the commit (see `drivers.commit`).
    """

    def __init__(self, destination: _FsspecObject, commit: Commit) -> None:
        self._filesystem, self._path = destination.filesystem, destination.path
        self._commit = commit
        self._writer_id = liveness.new_writer_id()
        self._temporary = f"{self._path}.aiotensor-{self._writer_id}"
        self._file: Any = None
        self._busy = threading.Lock()  # `discard` must wait for a call that outlived its caller

    def start(self) -> None:
        if set("*?[") & set(self._path):
            raise AccessError("fsspec would take a name with *, ? or [ for a pattern")
        with self._busy:
            if self._filesystem.isdir(self._path):
                raise AccessError("this is a folder, so a save will not replace it")
            self._file = self._filesystem.open(self._temporary, "wb")

    def append(self, data: bytes) -> None:
        with self._busy:
            self._file.write(data)

    def close(self) -> None:
        with self._busy:
            self._file.close()

    def publish(self) -> None:
        with self._busy:
            self._filesystem.mv(self._temporary, self._path)
            self._commit.state = State.COMMITTED

    def discard(self) -> None:
        with self._busy:
            with suppress(Exception):
                self._file.close()
            try:
                self._filesystem.rm_file(self._temporary)
            except Exception:
                liveness.mark_ended(self._writer_id)


class FsspecDriver(StagingDriver):
    """Reads and writes through fsspec. The storage options go to the file system."""

    request_nbytes = 8 << 20
    concurrency = 8

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._workers = ThreadPool("fsspec", self.concurrency)
        self._serial_worker = ThreadPool("fsspec", 1)

    async def _locate(self, url: str) -> _FsspecObject:
        create = partial(_FsspecObject, url, self._options, self._workers, self._serial_worker)
        return await _run(self._workers, create)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[_FsspecObject]:
        source = await self._locate(url)
        await source.run(source.pin)
        yield source

    def sibling(self, url: str, name: str) -> str:
        inner, separator, outer = url.partition("::")
        return f"{inner.rpartition('/')[0]}/{name}{separator}{outer}"

    async def list_folder(self, url: str) -> dict[str, str]:
        inner, separator, outer = url.partition("::")
        folder = inner.removesuffix("/") + "/"
        directory = await self._locate(url)
        names = await directory.run(directory.list_names)
        return {name: f"{folder}{name}{separator}{outer}" for name in names}

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        overwrite: bool,
        if_version: str | None,
        **_: object,
    ) -> None:
        if not overwrite or if_version is not None:
            raise ValueError("fsspec cannot write conditionally, as overwrite=False and rekey do")
        commit, destination = track(url), await self._locate(url)
        upload = _Upload(destination, commit)
        try:
            await destination.run(upload.start)
            async for chunk in chunks:
                await destination.run(upload.append, await self._workers.run(bytes, chunk))
            await destination.run(upload.close)
            commit.state = State.UNKNOWN
            await destination.run(upload.publish)
        except BaseException:
            # The job stays queued past the deadline, and runs if the file system ever answers.
            discarding = asyncio.wrap_future(destination.workers.submit(upload.discard))
            await clean_up(partial(asyncio.shield, discarding), DRIVER_CLEAN_UP_SECONDS)
            raise

    async def remove_unfinished(self, url: str, dead_urls: Sequence[str]) -> None:
        stored = await self._locate(url)
        await stored.run(stored.remove_abandoned)

    async def delete(self, url: str) -> None:
        stored = await self._locate(url)
        if not await stored.run(stored.filesystem.isfile, stored.path):
            raise NotFoundError("not found")
        await stored.run(stored.filesystem.rm_file, stored.path)

    async def aclose(self) -> None:
        self._workers.shutdown(wait=False)
        self._serial_worker.shutdown(wait=False)
