"""Opens the chain of files that a delta is built on, when its data is first wanted.

A delta lists all its bases, each with its digest, so they are opened at once and cannot be mixed
up with other versions. A patch that needs only the delta never opens them.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiotensor.core.errors import (
    AccessError,
    FormatError,
    IntegrityError,
    NotFoundError,
    WrongKeyError,
    error_context,
)
from aiotensor.core.tasks import map_concurrently
from aiotensor.core.threads import ThreadPool
from aiotensor.format.manifest import BaseFile, Extent, Manifest
from aiotensor.format.native import coded
from aiotensor.pipeline.open import MAX_CONCURRENT_OPENS, OpenCheckpoint
from aiotensor.pipeline.reopening import noticing_pruning


@contextmanager
def _blaming(base: BaseFile) -> Iterator[None]:
    """A base was sound when the delta was saved, so a failure to parse it means that it changed."""
    try:
        yield
    except (FormatError, IntegrityError, WrongKeyError) as error:
        raise IntegrityError(
            f"this is a delta, and its base {base.name!r} is damaged or has been replaced: "
            f"{error.args[0]}"
        ) from None


class LazyBases:
    """The `Manifest.bases` of an open checkpoint."""

    def __init__(self, opened: OpenCheckpoint, workers: ThreadPool) -> None:
        self._opened = opened
        self._workers = workers
        self._lock = asyncio.Lock()
        self.are_linked = not opened.manifest.bases

    async def link(self) -> None:
        """Open and check the bases, and set `Coding.base` all the way down the chain."""
        opened = self._opened
        async with self._lock, noticing_pruning(opened.readers[""]):
            if self.are_linked:
                return
            with error_context(opened.url):
                bases = opened.manifest.bases
                chain = await map_concurrently(bases, self._open, MAX_CONCURRENT_OPENS)
                for depth, base in enumerate(chain, 1):
                    if [b.digest for b in base.bases] != [b.digest for b in bases[depth:]]:
                        raise FormatError("the delta and its bases list different chains")
                for delta, base, file in zip([opened.manifest, *chain], chain, bases, strict=False):
                    extents = await self._extents_of_base(base, file)
                    await self._workers.run(coded.link, delta, extents)
            self.are_linked = True

    async def _open(self, base: BaseFile) -> Manifest:
        if not self._opened.store.has_folders:
            raise FormatError(
                f"this is a delta, and needs its base {base.name!r}; pass its path or URL, not a "
                "file object"
            )
        try:
            with _blaming(base):
                manifest = await self._opened.open_base(base)
        except AccessError as error:  # a signed URL, or a bucket that hides what it lacks
            error.args = (f"this is the base of a delta that is being read: {error.args[0]}",)
            raise
        except NotFoundError:
            raise NotFoundError(
                f"this is a delta, and its base {base.name!r} is missing; put that file beside it"
            ) from None
        if manifest.digest != base.digest:
            raise IntegrityError(
                f"this is a delta, and its base {base.name!r} has been replaced by another "
                "checkpoint"
            )
        return manifest

    async def _extents_of_base(self, manifest: Manifest, base: BaseFile) -> list[Extent | None]:
        try:
            with _blaming(base):
                return await self.extents_of(manifest)
        except NotFoundError as error:
            raise NotFoundError(
                f"this is a delta, and a shard of its base {base.name!r} is missing: {error}"
            ) from None

    async def extents_of(self, manifest: Manifest) -> list[Extent | None]:
        """Return where each stored entry of the checkpoint or of a base is, if in one place."""
        names = list(manifest.shards)
        shards = await map_concurrently(names, self._opened.open_shard, MAX_CONCURRENT_OPENS)

        def resolve() -> list[Extent | None]:
            real: dict[Extent, Extent] = {}
            for name, shard in zip(names, shards, strict=True):
                real |= manifest.shards[name](shard)
            return [
                real.get(entry.extent, entry.extent)
                if entry.stored_nbytes and not entry.tiles
                else None
                for entry in manifest.stored_entries
            ]

        return await self._workers.run(resolve)
