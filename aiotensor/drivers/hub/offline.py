"""Reads the files that huggingface_hub has downloaded, for use when requests are forbidden.

In that package's cache, each repository has a folder such as `models--org--name`. There,
`refs/<revision>` holds the hash of a commit, and `snapshots/<commit>/` has the downloaded files.
"""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from aiotensor.core.errors import NotFoundError, TransportError
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers.base import ThreadedSource
from aiotensor.drivers.file.driver import FileDriver
from aiotensor.drivers.hub import settings
from aiotensor.drivers.hub.url import HubUrl, is_commit

_FORBIDDEN = "and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids requests"


class CachedSource(ThreadedSource):
    """An open file of the cache. It has the same `url` and `version` as it would on the hub."""

    def __init__(self, address: HubUrl, size: int, file: ThreadedSource) -> None:
        self.url = str(address)
        self.size = size
        self.version = address.revision
        self._file = file

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        await self._file.read_into(buffer, offset=offset, on_filled=on_filled)


class HubCache:
    """Opens and lists what the cache holds. It never writes to the cache."""

    def __init__(self, workers: ThreadPool) -> None:
        self._workers = workers
        self._files = FileDriver()

    @asynccontextmanager
    async def open(self, address: HubUrl) -> AsyncIterator[CachedSource]:
        address, path = await self._workers.run(_locate, address)
        async with self._files.open(str(path)) as file:
            yield CachedSource(address, file.size, file)

    async def list_folder(self, address: HubUrl) -> dict[str, str]:
        return await self._workers.run(_list_folder, address)

    async def list_entries(self, address: HubUrl) -> list[str]:
        return await self._workers.run(lambda: os.listdir(_locate(address)[1]))

    async def aclose(self) -> None:
        await self._files.aclose()


def _locate(address: HubUrl) -> tuple[HubUrl, Path]:
    """Return the address, pinned to its commit, and the path of that file or folder."""
    cache = settings.cache_folder().absolute()
    repository = cache / "--".join([address.kind, *address.repo.split("/")])
    commit = address.revision
    if not is_commit(commit):
        with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            ref = repository.joinpath("refs", *address.revision.split("/"))
            commit = ref.read_text("ascii", "replace").strip()
    snapshot = repository / "snapshots" / commit
    if not is_commit(commit) or not snapshot.is_dir():
        # Not a NotFoundError, because the hub may well have the revision.
        raise TransportError(f"the hub's cache in {cache} lacks this revision, {_FORBIDDEN}")
    path = snapshot.joinpath(*address.path.split("/"))
    if not path.exists():
        raise NotFoundError(f"the hub's cache in {cache} lacks this file, {_FORBIDDEN}")
    return replace(address, revision=commit), path


def _list_folder(address: HubUrl) -> dict[str, str]:
    address, folder = _locate(address)
    return {
        path.name: str(replace(address, path=os.path.join(address.path, path.name)))
        for path in folder.iterdir()
        if path.is_file()
    }
