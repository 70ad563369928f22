"""One open checkpoint, and the transfers that run on it. The public calls are built on this."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar, TypeVarTuple

from aiotensor.core.errors import SourceChangedError, error_context
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.urls import fingerprint, redact
from aiotensor.format.manifest import Extent
from aiotensor.pipeline.load import headers
from aiotensor.pipeline.load.plan import in_file_order, plan
from aiotensor.pipeline.load.read_ahead import ReadAhead
from aiotensor.pipeline.load.request import Batch, ReadRequest
from aiotensor.pipeline.load.transfer import Transfer
from aiotensor.pipeline.open import OpenCheckpoint
from aiotensor.pipeline.progress import Progress, progress_reporter
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.selection import Catalog

T = TypeVar("T")
Args = TypeVarTuple("Args")

_log = logging.getLogger("aiotensor")


class ContentId(NamedTuple):
    """Equal in two processes that have opened the same content."""

    marks: object
    is_proof: bool
    """Whether the converse holds too."""


def check_one_version(of_ranks: Iterable[ContentId], url: str) -> None:
    if len(set(of_ranks)) > 1:
        with error_context(url):
            raise SourceChangedError(
                "the ranks have opened different checkpoints, or different versions of one"
            )


class ReadSession:
    def __init__(
        self, opened: OpenCheckpoint, catalog: Catalog, resources: Resources, verifying: bool
    ) -> None:
        self.opened = opened
        self.catalog = catalog
        self.resources = resources
        self.verifying = verifying
        store = opened.store
        self.batch_nbytes = resources.batch_nbytes(store.request_nbytes, store.concurrency)
        self.transfer_factory: Callable[..., Transfer] = Transfer
        self._resolved: dict[Extent, Extent] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._streamed: weakref.WeakSet[ReadRequest] = weakref.WeakSet()
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        await cancel_and_wait(list(self._tasks))
        for request in list(self._streamed):
            request.drop_tensors()

    def identity(self) -> ContentId:
        digest = self.opened.manifest.digest
        if digest and self.verifying:  # so copies on different machines' disks are one
            return ContentId(digest, True)
        sources = {name: reader.source for name, reader in self.opened.readers.items()}
        marks = tuple(sorted((name, one.size, one.version) for name, one in sources.items()))
        # A version tells apart only the states of one object: two objects may have the same.
        is_proof = all(version is not None for *_, version in marks)
        return ContentId((digest, fingerprint(self.opened.url), marks), is_proof)

    def check_open(self) -> None:
        if self._closed:
            raise ValueError("the checkpoint is closed")

    async def run_in_worker(self, function: Callable[[*Args], T], *args: *Args) -> T:
        self.check_open()
        with error_context(self.opened.url):
            return await self.resources.workers.run(function, *args)

    async def resolve_headers(self, request: ReadRequest) -> None:
        """Fetch the per-tensor headers that some formats have, and update the request's extents."""
        if reads := await self.run_in_worker(self._apply_known_headers, request):
            resolving = headers.resolve(reads, self.opened, self.resources.workers)
            self._resolved |= await self._to_its_end(self._track(asyncio.create_task(resolving)))
            await self.run_in_worker(self._apply_known_headers, request)

    def _apply_known_headers(self, request: ReadRequest) -> list[headers.Read]:
        """Use the headers fetched so far, and return the reads for those still missing."""
        for part in request.parts if self._resolved else ():
            part.extent = self._resolved.get(part.extent, part.extent)
        return headers.plan_reads(
            part.extent
            for part in request.parts
            if part.extent.header and (self.verifying or not part.extent.header.is_only_a_check)
        )

    async def plan(
        self, request: ReadRequest, *, in_given_order: bool = False, preallocate: bool = False
    ) -> None:
        """Cut the request into batches, in file order unless `in_given_order` is set."""
        await self.resolve_headers(request)
        await self.run_in_worker(self._plan, request, in_given_order, preallocate)

    def _plan(self, request: ReadRequest, in_given_order: bool, preallocate: bool) -> None:
        request.parts = request.parts if in_given_order else in_file_order(request.parts)
        request.batches = plan(request.parts, self.batch_nbytes, self.verifying)
        if preallocate:
            request.allocate_in_place()

    async def transfer(self, request: ReadRequest, progress: Progress) -> None:
        """Run a planned request to its end. After an error, the request holds no tensors."""
        try:
            await self._to_its_end(self.start_transfer(request, progress))
        except BaseException:
            await self.drop(request)
            raise

    async def drop(self, request: ReadRequest) -> None:
        if self._closed:  # its workers may be gone
            request.drop_tensors()
        else:
            await self.resources.workers.run_shielded(request.drop_tensors)

    def start_transfer(
        self, request: ReadRequest, progress: Progress, read_ahead: ReadAhead | None = None
    ) -> asyncio.Task[None]:
        """A transfer as a task, so that closing the checkpoint can stop it."""
        self.check_open()
        if read_ahead:
            self._streamed.add(request)
        return self._track(asyncio.create_task(self._transfer(request, progress, read_ahead)))

    def _track(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _to_its_end(self, task: asyncio.Task[T]) -> T:
        try:
            await asyncio.wait([task])
        finally:
            await cancel_and_wait([task])
        if task.cancelled():
            self.check_open()
        return task.result()

    async def _transfer(
        self, request: ReadRequest, progress: Progress, read_ahead: ReadAhead | None
    ) -> None:
        start = time.perf_counter()
        total = sum(batch.data_nbytes for batch in request.batches)
        async with progress_reporter(progress, total, self.resources.workers) as advance:
            await self.transfer_factory(
                self.opened,
                request,
                self.resources,
                verifying=self.verifying,
                gate=read_ahead.gate if read_ahead else None,
                on_done=partial(_report, advance, read_ahead),
            ).run()
        seconds = time.perf_counter() - start
        _log.info("read %s: %d bytes in %.3f s", redact(self.opened.url), total, seconds)


def _report(advance: Callable[[int], object], read_ahead: ReadAhead | None, batch: Batch) -> None:
    advance(batch.data_nbytes)
    if read_ahead:
        read_ahead.notify(batch)
