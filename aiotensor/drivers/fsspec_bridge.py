"""Any scheme that fsspec knows, through its blocking calls in threads."""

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

# fsspec has no common name for either. Its `ukey` hashes every detail, access times included.
_IDENTIFIERS = ("generation", "etag", "ino")
_TIMES = ("mtime", "lastmodified", "last_modified", "updated", "modificationtime", "modify")


def knows(scheme: str) -> bool:
    return scheme in fsspec.available_protocols() or scheme in fsspec.registry


def _translated(call: Callable[[*Args], T], *args: *Args) -> T:
    """Never quotes or chains an error, as file systems put signed URLs in theirs."""
    try:
        return call(*args)
    except (AiotensorError, ImportError, TypeError):
        raise
    except Exception as error:
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        number = error.errno if isinstance(error, OSError) else None
        cause = f"the file system raised {type(error).__name__}"
    with translate_os_errors():
        raise kind(number, cause) if issubclass(kind, OSError) else TransportError(cause)


class _Object:
    """A source, and what else is done with one URL. Its plain methods block."""

    def __init__(
        self, url: str, options: dict[str, Any], many: ThreadPool, one: ThreadPool
    ) -> None:
        self.system, self.path = fsspec.core.url_to_fs(url, **options)
        self.size = 0
        self.version: str | None = None
        # An archive has one position, and FTP one connection: threads would get each other's bytes.
        is_thread_safe = self.system.async_impl or isinstance(self.system, LocalFileSystem)
        self.workers = many if is_thread_safe else one

    async def run(self, call: Callable[[*Args], T], *args: *Args) -> T:
        return await self.workers.run(partial(_translated, call, *args))

    def _describe(self) -> tuple[int, str | None]:
        self.system.invalidate_cache(posixpath.dirname(self.path))
        info = {name.lower(): value for name, value in self.system.info(self.path).items()}
        if info["type"] == "directory":
            raise IsFolderError()
        if info.get("size") is None:
            raise TransportError("the file system does not tell the object's size")
        marks = [str(info[name]) for name in (*_IDENTIFIERS, *_TIMES) if info.get(name)]
        return info["size"], "-".join([str(info["size"]), *marks]) if marks else None

    def pin(self) -> None:
        self.size, self.version = self._describe()

    async def read_into(self, buffer: memoryview, *, offset: int) -> None:
        await self.run(self._read, buffer, offset)

    def _read(self, buffer: memoryview, offset: int) -> None:
        try:
            data = self.system.cat_file(self.path, start=offset, end=offset + len(buffer))
            is_same = self._describe() == (self.size, self.version)
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise SourceChangedError("the object was replaced while it was being read")
        if len(data) != len(buffer):
            raise TransportError("the file system returned another length than was asked for")
        buffer[:] = data

    def names(self) -> list[str]:
        self.system.invalidate_cache(self.path)
        return [posixpath.basename(path) for path in self.system.ls(self.path, detail=False)]


class _Upload:
    """Under a name of its own until it is whole, as some file systems publish as they go."""

    def __init__(self, destination: _Object) -> None:
        self._system, self._path = destination.system, destination.path
        self._temporary = f"{self._path}.aiotensor-{secrets.token_hex(8)}"
        self._file: Any = None

    def start(self) -> None:
        if set("*?[") & set(self._path):
            raise AccessError("fsspec would take a name with *, ? or [ for a pattern")
        if self._system.isdir(self._path):
            raise AccessError("this is a folder, so a save will not replace it")
        self._file = self._system.open(self._temporary, "wb")

    def append(self, chunk: memoryview) -> None:
        self._file.write(bytes(chunk))

    def publish(self) -> None:
        self._file.close()
        self._system.mv(self._temporary, self._path)

    def discard(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self._system.rm_file(self._temporary)


class FsspecDriver:
    request_nbytes = 8 << 20
    concurrency = 8

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._workers = ThreadPool("fsspec", self.concurrency)
        self._lone_worker = ThreadPool("fsspec", 1)

    async def _object(self, url: str) -> _Object:
        make = partial(_Object, url, self._options, self._workers, self._lone_worker)
        return await self._workers.run(partial(_translated, make))

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[_Object]:
        source = await self._object(url)
        await source.run(source.pin)
        yield source

    def sibling(self, url: str, name: str) -> str:
        inner, chain, outer = url.partition("::")
        return f"{inner.rpartition('/')[0]}/{name}{chain}{outer}"

    async def list_folder(self, url: str) -> dict[str, str]:
        inner, chain, outer = url.partition("::")
        folder = inner.removesuffix("/") + "/"
        listed = await self._object(url)
        names = await listed.run(listed.names)
        return {name: f"{folder}{name}{chain}{outer}" for name in names}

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
        destination = await self._object(url)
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
        doomed = await self._object(url)
        if not await doomed.run(doomed.system.isfile, doomed.path):
            raise NotFoundError("not found")
        await doomed.run(doomed.system.rm_file, doomed.path)

    async def aclose(self) -> None:
        self._workers.shutdown()
        self._lone_worker.shutdown()
