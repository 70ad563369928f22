"""One open checkpoint and the transfers that run on it. The public reading calls build on this.

A call builds a `ReadRequest`, passes it to `ReadSession.plan`, and then runs it with `transfer`,
or with `start_transfer` for a stream.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from aiotensor.core.errors import SourceChangedError, error_context
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.urls import fingerprint, redact
from aiotensor.format.manifest import Extent
from aiotensor.pipeline.load import headers
from aiotensor.pipeline.load.bases import LazyBases
from aiotensor.pipeline.load.plan import in_file_order, plan_batches
from aiotensor.pipeline.load.read_ahead import ReadAhead
from aiotensor.pipeline.load.request import Batch, ReadRequest
from aiotensor.pipeline.load.shards import LazyShards
from aiotensor.pipeline.load.transfer import Transfer
from aiotensor.pipeline.open import OpenCheckpoint
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.progress import Progress, progress_reporter
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.selection import Catalog

T = TypeVar("T")
Args = TypeVarTuple("Args")

_log = logging.getLogger("aiotensor")


class ContentId(NamedTuple):
    """Identifies what a process has opened, so that ranks can check that they agree."""

    value: object
    """Equal in two processes that have opened the same checkpoint."""
    proves_same_content: bool
    """True if equal values also guarantee equal content."""
    files: tuple[tuple[str, int, str | None], ...] = ()
    """The name, size and version of each other file that was opened and that no digest pins.

    Two processes may have opened different shards. They must agree on those that both opened.
    """


def is_one_version(identities: Iterable[ContentId]) -> bool:
    """Return True if the identities agree on everything that they have in common."""
    values, files = set(), set[tuple[str, int, str | None]]()
    for identity in identities:
        values.add(identity.value)
        files.update(identity.files)
    return len(values) <= 1 and len(files) == len({name for name, _, _ in files})


def check_one_version(identities: Iterable[ContentId], url: str) -> None:
    """Raise `SourceChangedError` unless the identities from all the ranks agree."""
    if not is_one_version(identities):
        with error_context(url):
            raise SourceChangedError(
                "the ranks have opened different checkpoints, or different versions of one"
            )


class ReadSession:
    """Plans and runs reads of one open checkpoint. Several may run concurrently.

    The session tracks the tasks that it starts, so that closing it stops all of them.
    """

    def __init__(
        self, opened: OpenCheckpoint, catalog: Catalog, resources: Resources, options: OpenOptions
    ) -> None:
        self.opened = opened
        self.catalog = catalog
        self.resources = resources
        self.verifying = bool(options.verify)
        store = opened.store
        self.batch_nbytes = resources.batch_nbytes(store.request_nbytes, store.concurrency)
        self.transfer_factory: Callable[..., Transfer] = Transfer
        """A distributed load replaces this, to share the fetching between ranks."""
        self._shards = LazyShards(opened, options, resources.workers)
        self._bases = LazyBases(opened, resources.workers)
        self._resolved_extents: dict[Extent, Extent] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._stream_requests: weakref.WeakSet[ReadRequest] = weakref.WeakSet()
        self._closed = False

    async def aclose(self) -> None:
        """Cancel the running transfers, and drop the tensors that streams have not handed out."""
        self._closed = True
        await cancel_and_wait(list(self._tasks))
        for request in list(self._stream_requests):
            request.drop_tensors()

    def identity(self) -> ContentId:
        """Identify the content by its digest if that is verified, otherwise by URL and versions."""
        digest = self.opened.manifest.digest
        if digest and self.verifying:  # copies on different machines' disks then count as equal
            return ContentId(digest, True)
        main, *others = sorted(
            (name, reader.source.size, reader.source.version)
            for name, reader in self.opened.readers.items()
            if name not in self.opened.manifest.shards
        )
        proves_same_content = all(version is not None for *_, version in (main, *others))
        # The URL is included because two different objects may have the same version.
        value = (digest, fingerprint(self.opened.url), main)
        return ContentId(value, proves_same_content, tuple(others))

    def check_open(self) -> None:
        if self._closed:
            raise ValueError("the checkpoint is closed")

    async def run_in_worker(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call `function` in a worker, and attach the checkpoint's URL to its errors."""
        self.check_open()
        with error_context(self.opened.url):
            return await self.resources.workers.run(function, *args)

    async def open_shards(self, names: Iterable[str] | None = None) -> None:
        """Open the named shards, or all shards, without waiting for a request to need them."""
        if shards := self.opened.manifest.shards:
            await self.run_until_closed(
                partial(self._shards.open, shards if names is None else names)
            )

    async def link_bases(self) -> None:
        """Open the files that a delta is built on, without waiting for a request to need them."""
        if not self._bases.are_linked:
            await self.run_until_closed(self._bases.link)

    async def run_until_closed(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await `start()` in a task, which is cancelled if the session is closed."""
        self.check_open()
        return await self._wait_for(self._track(asyncio.create_task(start())))

    async def resolve_extents(self, request: ReadRequest) -> None:
        """Replace the request's provisional extents, by opening shards and fetching headers."""
        if self.opened.manifest.shards and (
            names := await self.run_in_worker(self._shards.resolve, request)
        ):
            await self.open_shards(names)
            await self.run_in_worker(self._shards.resolve, request)
        if reads := await self.run_in_worker(self._apply_known_headers, request):
            resolving = headers.resolve(reads, self.opened, self.resources.workers)
            task = self._track(asyncio.create_task(resolving))
            self._resolved_extents |= await self._wait_for(task)
            await self.run_in_worker(self._apply_known_headers, request)

    def _apply_known_headers(self, request: ReadRequest) -> list[headers.HeaderRead]:
        """Use the headers fetched so far, and return the reads for those still missing."""
        if self._resolved_extents:
            for part in request.parts:
                part.extent = self._resolved_extents.get(part.extent, part.extent)
        return headers.plan_reads(
            part.extent
            for part in request.parts
            if part.extent.header and (self.verifying or not part.extent.header.is_only_a_check)
        )

    async def plan(
        self, request: ReadRequest, *, in_given_order: bool = False, preallocate: bool = False
    ) -> None:
        """Cut the request into batches, in file order unless `in_given_order` is set.

        Set `preallocate` if the call keeps every tensor: see `ReadRequest.allocate_in_place`.
        """
        if not self._bases.are_linked and await self.run_in_worker(_needs_bases, request):
            await self.link_bases()
        if self.opened.manifest.shards or not await self.run_in_worker(
            self._plan, request, in_given_order, preallocate
        ):
            await self.resolve_extents(request)
            await self.run_in_worker(self._plan, request, in_given_order, preallocate)

    def _plan(self, request: ReadRequest, in_given_order: bool, preallocate: bool) -> bool:
        """Plan the request, or return False if it needs headers that have not been fetched."""
        if self._apply_known_headers(request):
            return False
        if not in_given_order:
            request.parts = in_file_order(request.parts)
        request.batches = plan_batches(
            request.parts,
            self.batch_nbytes,
            verifying=self.verifying,
            is_local=self.opened.store.is_local,
        )
        if preallocate:
            request.allocate_in_place()
        return True

    async def transfer(self, request: ReadRequest, progress: Progress) -> None:
        """Run a planned request to its end. After an error, the request holds no tensors."""
        try:
            await self._wait_for(self.start_transfer(request, progress))
        except BaseException:
            await self.drop(request)
            raise

    async def drop(self, request: ReadRequest) -> None:
        """Release the request's tensors, in a worker if possible, because freeing takes time."""
        if self._closed:  # the client's workers may have been shut down
            request.drop_tensors()
        else:
            await self.resources.workers.run_shielded(request.drop_tensors)

    def start_transfer(
        self, request: ReadRequest, progress: Progress, read_ahead: ReadAhead | None = None
    ) -> asyncio.Task[None]:
        """Start a planned request as a task, which is cancelled if the session is closed."""
        self.check_open()
        if read_ahead:
            self._stream_requests.add(request)
        return self._track(asyncio.create_task(self._transfer(request, progress, read_ahead)))

    def _track(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _wait_for(self, task: asyncio.Task[T]) -> T:
        """Return the task's result. If the caller is cancelled, cancel the task and wait for it.

        If closing the session cancelled the task, this raises `ValueError`. A `CancelledError`
        would be wrong then, because nobody cancelled the caller.
        """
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
                wait_for_room=read_ahead.wait_for_room if read_ahead else None,
                on_done=partial(_report_batch, advance, read_ahead),
            ).run()
        seconds = time.perf_counter() - start
        _log.info("read %s: %d bytes in %.3f s", redact(self.opened.url), total, seconds)


def _needs_bases(request: ReadRequest) -> bool:
    codings = (part.extent.coding for part in request.parts if part.nbytes)
    return any(coding and coding.origin is not None for coding in codings)


def _report_batch(
    advance: Callable[[int], object], read_ahead: ReadAhead | None, batch: Batch
) -> None:
    advance(batch.data_nbytes)
    if read_ahead:
        read_ahead.notify(batch)
