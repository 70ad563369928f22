"""One open checkpoint, and the transfers that run on it. The public calls are built on this."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from aiotensor._catalog import Catalog
from aiotensor._errors import SourceChangedError, blaming
from aiotensor._tasks import stop
from aiotensor._urls import fingerprint, redact
from aiotensor.format.manifest import Extent
from aiotensor.pipeline import headers
from aiotensor.pipeline.opening import Opened
from aiotensor.pipeline.plan import Batch, in_file_order, plan
from aiotensor.pipeline.progress import Progress, reporting
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.transfer import Transfer
from aiotensor.pipeline.wanted import Wanted
from aiotensor.pipeline.window import Window

T = TypeVar("T")
W = TypeVar("W", bound=Wanted)

_log = logging.getLogger("aiotensor")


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


class _Unlocated(NamedTuple, Generic[W]):
    wanted: W
    reads: list[headers.Read]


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

        def make_plan(wanted: W) -> W:
            wanted.parts = wanted.parts if in_given_order else in_file_order(wanted.parts)
            wanted.batches = plan(wanted.parts, self.batch_nbytes, self.verifying)
            if keeps_all:
                wanted.allocate_in_place()
            return wanted

        return await self.locate(make, make_plan)

    async def locate(self, make: Callable[[], W], then: Callable[[W], T]) -> T:
        """Call `make`, and `then` once the real extents are known: mostly in one hop."""

        def end(wanted: W) -> T:
            for part in wanted.parts if self._resolved else ():
                part.extent = self._resolved.get(part.extent, part.extent)
            return then(wanted)

        def begin() -> T | _Unlocated[W]:
            wanted = make()
            extents = (
                part.extent
                for part in wanted.parts
                if part.extent.header and (self.verifying or not part.extent.header.is_only_a_check)
            )
            reads = headers.plan_reads(e for e in extents if e not in self._resolved)
            return _Unlocated(wanted, reads) if reads else end(wanted)

        begun = await self.in_worker(begin)
        if not isinstance(begun, _Unlocated):
            return begun
        resolving = headers.resolve(begun.reads, self.opened, self.resources.workers)
        self._resolved |= await self._to_its_end(self._track(asyncio.create_task(resolving)))
        return await self.in_worker(partial(end, begun.wanted))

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
