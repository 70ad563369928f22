"""The fallback driver, for any scheme that fsspec knows and no other driver serves.

It runs fsspec's blocking calls in workers. fsspec cannot pin a version of an object, so the driver
checks after every read that the object's size and version are unchanged.

fsspec chains URLs with `::`, as in `zip://model.aiot::file:///bundle.zip`. The first URL of a chain
names the object, and the others name the containers around it.
"""

import posixpath
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable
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
from aiotensor.drivers.base import IsFolderError

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The fields of `info()` that make up a version. Each file system has its own names for an object's
# identifier and modification time. fsspec's `ukey` is unsuitable because it hashes every field,
# including the access time.
_IDENTIFIER_FIELDS = ("generation", "etag", "ino")
_TIME_FIELDS = ("mtime", "lastmodified", "last_modified", "updated", "modificationtime", "modify")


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
        self.workers = workers if is_thread_safe else serial_worker

    async def run(self, call: Callable[[*Args], T], *args: *Args) -> T:
        """Run a blocking call in a worker that is safe for this file system."""
        return await self.workers.run(partial(_call_translating_errors, call, *args))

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
        await self.run(self._read, buffer, offset)

    def _read(self, buffer: memoryview, offset: int) -> None:
        try:
            data = self.filesystem.cat_file(self.path, start=offset, end=offset + len(buffer))
            is_unchanged = self._size_and_version() == (self.size, self.version)
        except FileNotFoundError:
            is_unchanged = False
        if not is_unchanged:
            raise SourceChangedError("the object was replaced while it was being read")
        if len(data) != len(buffer):
            raise TransportError("the file system returned another length than was asked for")
        buffer[:] = data

    def list_names(self) -> list[str]:
        self.filesystem.invalidate_cache(self.path)
        return [posixpath.basename(path) for path in self.filesystem.ls(self.path, detail=False)]


class _Upload:
    """A write to a temporary name, which is renamed once it is complete. Every method blocks.

    The temporary name is needed because some file systems expose an object while it is written.
    """

    def __init__(self, destination: _FsspecObject) -> None:
        self._filesystem, self._path = destination.filesystem, destination.path
        self._temporary = f"{self._path}.aiotensor-{secrets.token_hex(8)}"
        self._file: Any = None

    def start(self) -> None:
        if set("*?[") & set(self._path):
            raise AccessError("fsspec would take a name with *, ? or [ for a pattern")
        if self._filesystem.isdir(self._path):
            raise AccessError("this is a folder, so a save will not replace it")
        self._file = self._filesystem.open(self._temporary, "wb")

    def append(self, chunk: memoryview) -> None:
        self._file.write(bytes(chunk))

    def publish(self) -> None:
        self._file.close()
        self._filesystem.mv(self._temporary, self._path)

    def discard(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self._filesystem.rm_file(self._temporary)


class FsspecDriver:
    """Reads and writes through fsspec. The storage options go to the file system."""

    request_nbytes = 8 << 20
    concurrency = 8

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._workers = ThreadPool("fsspec", self.concurrency)
        self._serial_worker = ThreadPool("fsspec", 1)

    async def _locate(self, url: str) -> _FsspecObject:
        create = partial(_FsspecObject, url, self._options, self._workers, self._serial_worker)
        return await self._workers.run(partial(_call_translating_errors, create))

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
        destination = await self._locate(url)
        upload = _Upload(destination)
        try:
            await destination.run(upload.start)
            async for chunk in chunks:
                await destination.run(upload.append, chunk)
            await destination.run(upload.publish)
        except BaseException:
            await destination.workers.run_shielded(upload.discard)
            raise

    async def delete(self, url: str) -> None:
        stored = await self._locate(url)
        if not await stored.run(stored.filesystem.isfile, stored.path):
            raise NotFoundError("not found")
        await stored.run(stored.filesystem.rm_file, stored.path)

    async def aclose(self) -> None:
        self._workers.shutdown()
        self._serial_worker.shutdown()
