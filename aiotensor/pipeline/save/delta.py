"""The base of a delta that is being saved, which supplies the chunks to compare with."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from aiotensor.core import urls
from aiotensor.core.errors import FormatError, error_context
from aiotensor.drivers.file.driver import local_path
from aiotensor.format import checksums, limits, tree
from aiotensor.format.encoding import BaseIndex
from aiotensor.format.manifest import BaseFile, Extent, TensorEntry
from aiotensor.format.parsing import check_relative
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.load.bases import LazyBases
from aiotensor.pipeline.open import OpenCheckpoint, open_checkpoint
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.resources import Location

ReadInto = Callable[[memoryview, int], None]
"""Fills a buffer with a tensor's stored bytes from the given offset on, in a worker."""


@dataclass(frozen=True)
class KeptCopy:
    """The tensors of a checkpoint that this process saved, and still has in memory."""

    digest: str | None
    tensors: Mapping[str, ReadInto]
    """By flat name."""


@dataclass(frozen=True)
class DeltaBase:
    """An open base. Entries are numbered as in its `Manifest.stored_entries`."""

    opened: OpenCheckpoint
    index: BaseIndex
    extents: list[Extent | None]
    in_memory: Mapping[int, ReadInto] | None
    """The tensors that need no fetching. If this is not None, nothing else can be fetched."""
    read_limit: asyncio.Semaphore

    @property
    def file_names(self) -> set[str]:
        """The names of the base, and of the bases and shards that were opened for it."""
        return {urls.name_of(self.opened.url), *self.opened.readers} - {""}


@asynccontextmanager
async def open_base(
    destination: Location, url: str, key: Keys, kept: KeptCopy | None = None
) -> AsyncIterator[DeltaBase]:
    """Open the checkpoint `url` as the base of a save. `kept` is used if it is that checkpoint."""
    store, workers = destination.store, destination.resources.workers
    urls.check_url(url)
    name = urls.name_of(url)
    if not (name and store.has_folders and await workers.run(_is_beside, destination, url, name)):
        raise ValueError("base must be a file in the folder that the delta is saved to")
    name = await workers.run(_lasting_name, destination, name)
    try:
        check_relative(name)
    except FormatError:  # a load would refuse the delta
        raise ValueError(f"a delta cannot refer to the name {name!r}; rename the base") from None
    location = replace(destination, url=store.sibling(destination.url, name))
    options = OpenOptions(None, True, None, key, None, False)
    async with open_checkpoint(location, options) as opened:
        manifest = opened.manifest
        if not manifest.digest or opened.url != location.url:
            raise ValueError("base must be an .aiot file; convert it to one first")
        chain = [BaseFile(name, manifest.digest, manifest.file_key), *manifest.bases]
        await workers.run(_check_not_replaced, destination, [base.name for base in chain])
        with error_context(destination.url):
            limits.check("the number of a delta's bases", len(chain), limits.BASES)
        kept = kept if kept and kept.digest == manifest.digest else None
        bases = LazyBases(opened, workers)
        if not kept:
            await bases.link()
        with error_context(location.url):
            extents = await bases.extents_of(manifest)
        if shards := opened.readers.keys() - {"", *(base.name for base in chain)}:
            await workers.run(_check_not_replaced, destination, shards)
        index = await workers.run(_index_of, opened, chain, extents)
        in_memory = None
        if kept:
            in_memory = {n: kept.tensors[name] for name, n in index.tensors.items()}
        yield DeltaBase(opened, index, extents, in_memory, asyncio.Semaphore(store.concurrency))


def _is_beside(destination: Location, url: str, name: str) -> bool:
    sibling = destination.store.sibling(destination.url, name)
    if _is_path(url) and _is_path(sibling):
        folders = (os.path.realpath(os.path.dirname(local_path(each))) for each in (url, sibling))
        return len(set(folders)) == 1
    same_scheme = urls.scheme_of(url) == urls.scheme_of(sibling)
    return same_scheme and destination.store.sibling(url, name) == sibling


def _lasting_name(destination: Location, name: str) -> str:
    """Follow a link to another file of the folder, as a link such as `latest` will be moved."""
    if not _is_path(destination.url):
        return name
    path = destination.store.sibling(destination.url, name)
    folder, target = os.path.split(os.path.realpath(path))
    return target if folder == os.path.realpath(os.path.dirname(path)) else name


def _check_not_replaced(destination: Location, names: Collection[str]) -> None:
    """Raise if the destination is one of these files of its folder, which the delta needs."""
    if _is_path(destination.url):
        paths = (destination.store.sibling(destination.url, name) for name in names)
        is_replaced = os.path.realpath(local_path(destination.url)) in map(os.path.realpath, paths)
    else:
        is_replaced = urls.name_of(destination.url) in names
    if is_replaced:
        raise ValueError("the delta would replace one of its own bases; give it a new name")


def _is_path(url: str) -> bool:
    return urls.scheme_of(url) in (None, "file")


def _index_of(
    opened: OpenCheckpoint, chain: list[BaseFile], extents: list[Extent | None]
) -> BaseIndex:
    """List the entries that a delta can build on: those in one place, with the same chunks."""
    manifest = opened.manifest
    numbers = {
        entry: number
        for number, (entry, extent) in enumerate(zip(manifest.stored_entries, extents, strict=True))
        if extent and extent.chunk_nbytes == checksums.CHUNK_NBYTES
    }
    tensors: dict[str, int] = {}
    ambiguous = set()
    for name, leaf in tree.leaves(manifest.tree):
        if isinstance(leaf, TensorEntry):
            number = numbers.get(leaf, -1)
            if tensors.setdefault(name, number) != number or number < 0:
                ambiguous.add(name)
    return BaseIndex(
        chain,
        manifest.stored_entries,
        {name: number for name, number in tensors.items() if name not in ambiguous},
        {name: numbers[entry] for name, entry in manifest.files.items() if entry in numbers},
    )
