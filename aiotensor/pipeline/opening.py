"""From a URL to a manifest and the open objects that it refers to."""

from collections.abc import AsyncIterator, Generator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from aiotensor._errors import AccessError, FormatError, NotFoundError, blaming
from aiotensor._tasks import run_all, uninterrupted
from aiotensor._workers import Workers
from aiotensor.drivers.contract import IsFolderError
from aiotensor.drivers.store import Reader, Store
from aiotensor.format import registry, shards
from aiotensor.format.manifest import HEAD_NBYTES, Manifest, Span, Stored
from aiotensor.format.shards import ShardIndex

T = TypeVar("T")

_SHARDS_AT_ONCE = 16


@dataclass(frozen=True)
class Opened:
    url: str
    store: Store
    manifest: Manifest
    readers: Mapping[str, Reader]
    """By the `source` of an extent."""


@asynccontextmanager
async def open_checkpoint(
    store: Store, url: str, only: registry.Format | None, workers: Workers
) -> AsyncIterator[Opened]:
    opener = _Opener(store, only, workers)
    try:
        with blaming(url):
            opened = await opener.open(url)
        yield opened
    finally:
        await uninterrupted(opener.objects.aclose())


class _Opener:
    def __init__(self, store: Store, only: registry.Format | None, workers: Workers) -> None:
        self.objects = AsyncExitStack()
        self._store = store
        self._only = only
        self._workers = workers
        self._readers: dict[str, Reader] = {}

    async def open(self, url: str) -> Opened:
        main = await self._open_object_or_folder(url)
        parsed = await self._parse("", main)
        if isinstance(parsed, ShardIndex):
            parsed = await self._merge_shards(parsed, main)
        return Opened(main.url, self._store, parsed, self._readers)

    async def _open_object(self, url: str) -> Reader:
        return await self.objects.enter_async_context(self._store.open(url))

    async def _open_object_or_folder(self, url: str) -> Reader:
        if not url.endswith("/"):
            with suppress(IsFolderError):
                return await self._open_object(url)
        listing = await self._store.list_folder(url)
        if listing is not None:
            return await self._open_object(listing[shards.choose(listing)])
        denied = None
        for name in shards.USUAL_NAMES:
            try:
                with suppress(NotFoundError):
                    return await self._open_object(self._store.sibling(url, name))
            except AccessError as error:  # as a bucket that may not be listed says of what it lacks
                denied = error
        if denied:
            raise denied
        try:
            return await self._open_object(url)
        except NotFoundError:
            raise NotFoundError(f"the folder has none of {', '.join(shards.USUAL_NAMES)}") from None

    async def _merge_shards(self, index: ShardIndex, main: Reader) -> Manifest:
        files = await self._workers.run(lambda: index.files)
        manifests = {}
        waiting = iter(files)

        async def open_shards() -> None:
            for file in waiting:
                reader = await self._open_object(self._store.resolve(main, file))
                parsed = await self._parse(file, reader)
                if isinstance(parsed, ShardIndex):
                    raise FormatError(f"the shard {file!r} is itself an index")
                manifests[file] = parsed

        await run_all(open_shards() for _ in files[:_SHARDS_AT_ONCE])
        return await self._workers.run(index.merge, {file: manifests[file] for file in files})

    async def _parse(self, name: str, reader: Reader) -> Manifest | ShardIndex:
        self._readers[name] = reader
        size = reader.source.size
        with blaming(reader.url):
            head = await self._read(reader, Span(0, min(size, HEAD_NBYTES)), b"")
            parser = registry.parse(Stored(name, size, bytes(head)), self._only)
            step = await self._workers.run(_resume, parser, None)
            while isinstance(step, Span):
                data = await self._read(reader, step, head)
                step = await self._workers.run(_resume, parser, data)
        return step

    async def _read(self, reader: Reader, span: Span, head: bytes | bytearray) -> bytearray:
        if span.offset + span.nbytes > reader.source.size:
            raise FormatError("the file is cut short")
        data = await self._workers.run(bytearray, span.nbytes)
        known = head[span.offset : span.offset + span.nbytes]
        data[: len(known)] = known
        await reader.read_into(memoryview(data)[len(known) :], span.offset + len(known))
        return data


def _resume(parser: Generator[Span, bytes, T], data: bytearray | None) -> Span | T:
    try:
        return next(parser) if data is None else parser.send(bytes(data))
    except StopIteration as end:
        result: T = end.value
        return result
