"""Opens the shards and data files of a checkpoint: any number at once, and while it is pruned."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiotensor.core import descriptors
from aiotensor.core.errors import AccessError, NotFoundError, SourceChangedError, error_context
from aiotensor.core.threads import ThreadPool
from aiotensor.core.urls import scheme_of
from aiotensor.drivers.base import ThreadedSource
from aiotensor.drivers.file.driver import FileSource
from aiotensor.drivers.store import Reader, Store

_ENDING_NBYTES = 1 << 16


class ReopeningSource(ThreadedSource):
    """A local file that holds no descriptor. Each read opens it again, and checks its version."""

    def __init__(self, reader: Reader, url: str) -> None:
        self.size = reader.source.size
        self.version = reader.source.version
        self._url = url
        self._store = reader.store

    async def read_into(
        self, buffer: memoryview, *, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        try:
            async with self._store.open(self._url) as reader:
                source = reader.source
                if not isinstance(source, FileSource) or source.version != self.version:
                    raise SourceChangedError("the file was replaced while it was being read")
                await source.read_into(buffer, offset=offset, on_filled=on_filled)
        except NotFoundError:
            raise SourceChangedError("the file was removed while it was being read") from None


@asynccontextmanager
async def open_within_file_limit(
    store: Store, url: str, workers: ThreadPool
) -> AsyncIterator[Reader]:
    """Open an object like `Store.open`, but keep a local file open only if it gets a slot."""
    async with store.open(url) as reader:
        holder = object()
        if not isinstance(reader.source, FileSource) or descriptors.take_slot(holder):
            try:
                yield reader
            finally:
                descriptors.release_slot(holder)
            return
    # The working directory, or a link such as `latest`, may change while the checkpoint is open.
    lasting_url = url if scheme_of(url) else await workers.run(os.path.realpath, url)
    yield Reader(url, ReopeningSource(reader, lasting_url), store)


@asynccontextmanager
async def noticing_pruning(main: Reader) -> AsyncIterator[None]:
    """Report a missing shard as `SourceChangedError` if its open main file has been replaced.

    Callers take `NotFoundError` to mean that there is no checkpoint, and start from scratch.
    """
    try:
        yield
    except (NotFoundError, AccessError):  # a bucket may deny access to a missing object
        if await _has_changed(main):
            with error_context(main.url):
                raise SourceChangedError(
                    "the checkpoint was replaced, and its shards removed, while it was open"
                ) from None
        raise


async def _has_changed(main: Reader) -> bool:
    with suppress(AccessError):
        try:
            async with main.store.open(main.url) as current:
                old, new = main.source, current.source
                if (old.size, old.version) != (new.size, new.version):
                    return True
                # Without versions, only the bytes can tell. An index names its shards, or ends in
                # a checksum of their names.
                return old.version is None and await _ending(main) != await _ending(current)
        except (NotFoundError, SourceChangedError):
            return True
    return False


async def _ending(reader: Reader) -> bytearray:
    data = bytearray(min(reader.source.size, _ENDING_NBYTES))
    await reader.read_into(memoryview(data), reader.source.size - len(data))
    return data
