"""One open checkpoint, and the transfers that run on it. The public calls are built on this."""

import asyncio
import logging
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from aiotensor._catalog import Catalog
from aiotensor._client import access
from aiotensor._errors import FormatError, IntegrityError, SourceChangedError, blaming
from aiotensor._keys import Keys, checked_keys
from aiotensor._options import URL, AnyClient, StorageOptions, Verify
from aiotensor._tasks import stop
from aiotensor._urls import fingerprint, redact
from aiotensor.drivers.options import check_flags
from aiotensor.format import registry, tree
from aiotensor.format.manifest import Extent, Manifest, TensorEntry, Tree
from aiotensor.pipeline import headers
from aiotensor.pipeline.opening import Opened, open_checkpoint
from aiotensor.pipeline.plan import Batch, in_file_order, plan
from aiotensor.pipeline.progress import Progress, reporting
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.transfer import Transfer
from aiotensor.pipeline.wanted import Wanted
from aiotensor.pipeline.window import Window

T = TypeVar("T")
W = TypeVar("W", bound=Wanted)

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Opening:
    """The options that say how to open a checkpoint."""

    root: str | None
    verify: Verify
    expect: str | None
    key: Keys = field(repr=False)
    format: str | None
    u16_as_bfloat16: bool
    client: AnyClient
    storage_options: StorageOptions = field(repr=False)

    def __post_init__(self) -> None:
        check_flags(u16_as_bfloat16=self.u16_as_bfloat16)
        if not isinstance(self.verify, bool) and self.verify != "required":
            raise ValueError(f"verify must be True, False or 'required', not {self.verify!r}")
        if not isinstance(self.root, str | None):
            raise TypeError(f"root must be a string, not {type(self.root).__name__}")
        if self.expect is not None:
            if not isinstance(self.expect, str) or not re.fullmatch(
                "blake3:[0-9a-f]{64}", self.expect
            ):
                raise ValueError("expect must be a digest: 'blake3:' and 64 hexadecimal digits")
            if not self.verify:
                raise ValueError("expect cannot be honoured with verify=False")

    @asynccontextmanager
    async def open(self, url: URL) -> AsyncIterator["Reading"]:
        keys = checked_keys(self.key)
        only = None if self.format is None else registry.named(self.format)
        async with AsyncExitStack() as stack:
            way = await stack.enter_async_context(access(url, self.client, self.storage_options))
            with blaming(way.url):
                try:
                    opened = await stack.enter_async_context(
                        open_checkpoint(way.store, way.url, way.resources, keys, only)
                    )
                except FormatError as error:
                    if self.expect:
                        raise IntegrityError(
                            f"not the content expected: {error.args[0]}"
                        ) from error
                    raise
                self._check_trust(opened.manifest)
            _log.debug("opened %s as %s", redact(opened.url), opened.manifest.format)
            catalog = await way.resources.workers.run(self._catalog, opened.manifest.tree)
            reading = Reading(opened, catalog, way.resources, bool(self.verify))
            yield await stack.enter_async_context(aclosing(reading))

    def _check_trust(self, manifest: Manifest) -> None:
        if self.verify == "required" and manifest.unverifiable:
            raise IntegrityError(f"cannot be verified: {manifest.unverifiable}")
        if self.expect and manifest.digest != self.expect:
            found = "another" if manifest.is_encrypted else manifest.digest or "none"
            raise IntegrityError(f"not the content expected: its digest is {found}")
        if self.expect and not manifest.is_tamper_proof:
            raise IntegrityError("expect needs a file that was saved with checksum='blake3'")

    def _catalog(self, structure: Tree) -> Catalog:
        if self.u16_as_bfloat16:
            structure = tree.replace_leaves(structure, TensorEntry, partial(_as_bfloat16, {}))
        return Catalog(structure, self.root)


def _as_bfloat16(seen: dict[TensorEntry, TensorEntry], _: str, entry: TensorEntry) -> TensorEntry:
    if entry.dtype != "uint16":
        return entry
    return seen.setdefault(entry, replace(entry, dtype="bfloat16"))


class Identity(NamedTuple):
    """Equal in two processes that have opened the same content."""

    marks: object
    is_proof: bool
    """Whether the converse holds too."""


def check_one_version(of_ranks: Iterable[Identity], url: str) -> None:
    if len(set(of_ranks)) > 1:
        with blaming(url):
            raise SourceChangedError(
                "the ranks have opened different checkpoints, or different versions of one"
            )


class Reading:
    def __init__(
        self, opened: Opened, catalog: Catalog, resources: Resources, verifying: bool
    ) -> None:
        self.opened = opened
        self.catalog = catalog
        self.resources = resources
        self.verifying = verifying
        store = opened.store
        self.batch_nbytes = resources.batch_nbytes(store.request_nbytes, store.concurrency)
        self.make_transfer: Callable[..., Transfer] = Transfer
        self._resolved: dict[Extent, Extent] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._streamed: weakref.WeakSet[Wanted] = weakref.WeakSet()
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        await stop(list(self._tasks))
        for wanted in list(self._streamed):
            wanted.drop_tensors()

    def identity(self) -> Identity:
        digest = self.opened.manifest.digest
        if digest and self.verifying:  # so copies on different machines' disks are one
            return Identity(digest, True)
        sources = {name: reader.source for name, reader in self.opened.readers.items()}
        marks = tuple(sorted((name, one.size, one.version) for name, one in sources.items()))
        # A version tells apart only the states of one object: two objects may have the same.
        is_proof = all(version is not None for *_, version in marks)
        return Identity((digest, fingerprint(self.opened.url), marks), is_proof)

    def check_open(self) -> None:
        if self._closed:
            raise ValueError("the checkpoint is closed")

    async def in_worker(self, function: Callable[[], T]) -> T:
        self.check_open()
        with blaming(self.opened.url):
            return await self.resources.workers.run(function)

    async def prepare(
        self, make: Callable[[], W], *, in_given_order: bool = False, keeps_all: bool = False
    ) -> W:
        """Call `make` in a worker, and plan the reads for what it wants."""

        def make_plan(wanted: W) -> None:
            for part in wanted.parts if self._resolved else ():
                part.extent = self._resolved.get(part.extent, part.extent)
            wanted.parts = wanted.parts if in_given_order else in_file_order(wanted.parts)
            wanted.batches = plan(wanted.parts, self.batch_nbytes, self.verifying)
            if keeps_all:
                wanted.allocate_in_place()

        def begin() -> tuple[W, list[headers.Read]]:
            wanted = make()
            extents = (
                part.extent
                for part in wanted.parts
                if part.extent.header and (self.verifying or not part.extent.header.is_only_a_check)
            )
            reads = headers.plan_reads(e for e in extents if e not in self._resolved)
            if not reads:
                make_plan(wanted)
            return wanted, reads

        wanted, reads = await self.in_worker(begin)
        if reads:
            resolving = headers.resolve(reads, self.opened, self.resources.workers)
            self._resolved |= await self._to_its_end(self._track(asyncio.create_task(resolving)))
            await self.in_worker(partial(make_plan, wanted))
        return wanted

    async def run(self, wanted: Wanted, progress: Progress) -> None:
        try:
            await self._to_its_end(self.start(wanted, progress))
        except BaseException:
            await self.drop(wanted)
            raise

    async def drop(self, wanted: Wanted) -> None:
        if self._closed:  # its workers may be gone
            wanted.drop_tensors()
        else:
            await self.resources.workers.finish(wanted.drop_tensors)

    def start(
        self, wanted: Wanted, progress: Progress, window: Window | None = None
    ) -> asyncio.Task[None]:
        """A transfer as a task, so that closing the checkpoint can stop it."""
        self.check_open()
        if window:
            self._streamed.add(wanted)
        return self._track(asyncio.create_task(self._transfer(wanted, progress, window)))

    def _track(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _to_its_end(self, task: asyncio.Task[T]) -> T:
        try:
            await asyncio.wait([task])
        finally:
            await stop([task])
        if task.cancelled():
            self.check_open()
        return task.result()

    async def _transfer(self, wanted: Wanted, progress: Progress, window: Window | None) -> None:
        start = time.perf_counter()
        total = sum(batch.data_nbytes for batch in wanted.batches)
        async with reporting(progress, total, self.resources.workers) as advance:
            await self.make_transfer(
                self.opened,
                wanted,
                self.resources,
                verifying=self.verifying,
                gate=window.gate if window else None,
                on_done=partial(_report, advance, window),
            ).run()
        seconds = time.perf_counter() - start
        _log.info("read %s: %d bytes in %.3f s", redact(self.opened.url), total, seconds)


def _report(advance: Callable[[int], object], window: Window | None, batch: Batch) -> None:
    advance(batch.data_nbytes)
    if window:
        window.notify(batch)
