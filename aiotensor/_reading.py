"""One open checkpoint, and the transfers that run on it. The public calls are built on this."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from aiotensor._catalog import Catalog
from aiotensor._client import access
from aiotensor._errors import IntegrityError, blaming
from aiotensor._options import URL, AnyClient, StorageOptions, Verify, check_root, check_verify
from aiotensor._tasks import stop
from aiotensor._urls import redact
from aiotensor.format import registry, tree
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.pipeline import caller
from aiotensor.pipeline.opening import Opened, open_checkpoint
from aiotensor.pipeline.plan import Batch, Target, plan
from aiotensor.pipeline.progress import Progress, check_progress, reporting
from aiotensor.pipeline.resources import Resources
from aiotensor.pipeline.stream import Window
from aiotensor.pipeline.transfer import Materializer, Transfer

if TYPE_CHECKING:
    from aiotensor.pipeline.request import Request

T = TypeVar("T")

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class Delivery:
    """The form in which a call wants its tensors."""

    device: object
    dtype: object
    progress: Progress
    caller: caller.Caller

    @classmethod
    def of(cls, *, device: object, dtype: object, progress: Progress) -> "Delivery":
        """Must be called on the caller's thread, at the call."""
        check_progress(progress)
        return cls(device, dtype, progress, caller.current())

    def request(self) -> "Request":
        from aiotensor.pipeline.request import Request  # imports torch, so only in a worker

        return Request(self.device, self.dtype, self.caller)


@asynccontextmanager
async def open_reading(
    url: URL,
    *,
    root: str | None,
    verify: Verify,
    format: str | None,
    client: AnyClient,
    storage_options: StorageOptions,
) -> AsyncIterator["Reading"]:
    check_verify(verify)
    check_root(root)
    only = None if format is None else registry.named(format)
    async with (
        access(url, client, storage_options) as way,
        open_checkpoint(way.store, way.url, only, way.resources.workers) as opened,
    ):
        if verify == "required" and opened.manifest.unverifiable:
            with blaming(opened.url):
                raise IntegrityError(f"cannot be verified: {opened.manifest.unverifiable}")
        _log.debug("opened %s as %s", redact(opened.url), opened.manifest.format)
        catalog = await way.resources.workers.run(Catalog, opened.manifest.tree, root)
        async with aclosing(Reading(opened, catalog, way.resources, bool(verify))) as reading:
            yield reading


class Reading:
    def __init__(
        self, opened: Opened, catalog: Catalog, resources: Resources, verifying: bool
    ) -> None:
        self.manifest = opened.manifest
        self.catalog = catalog
        self._opened = opened
        self._resources = resources
        self._verifying = verifying
        store = opened.store
        self._batch_nbytes = resources.batch_nbytes(store.request_nbytes, store.concurrency)
        self._transfers: set[asyncio.Task[None]] = set()
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        await stop(list(self._transfers))

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the checkpoint is closed")

    async def in_worker(self, function: Callable[[], T]) -> T:
        self._check_open()
        with blaming(self._opened.url):
            return await self._resources.workers.run(function)

    async def load(self, choose: Callable[[], Tree], delivery: Delivery, *, as_tree: bool) -> Tree:
        """The tree that `choose` gives, with tensors for its entries."""

        def prepare() -> tuple["Request", Tree, list[Batch]]:
            request = delivery.request()
            targets = tree.replace_leaves(
                choose(), TensorEntry, lambda name, e: request.want(name, e, in_tree=as_tree)
            )
            batches = request.plan(self._batch_nbytes)
            for batch in batches:  # now, which saves a hop each
                if batch.in_place:
                    request.materializer.allocate(batch.pieces[0])
            return request, targets, batches

        request, targets, batches = await self.in_worker(prepare)
        async with self._holding(request):
            await self._run(batches, request.materializer, delivery.progress)
            return await self.in_worker(
                lambda: tree.replace_leaves(targets, Target, lambda _, t: request.result(t))
            )

    async def stream(
        self, choose: Callable[[], Mapping[str, TensorEntry]], delivery: Delivery
    ) -> AsyncGenerator[tuple[str, Any]]:
        def prepare() -> tuple["Request", dict[Target, list[str]], list[Batch]]:
            request = delivery.request()
            names: dict[Target, list[str]] = {}
            for name, entry in choose().items():
                names.setdefault(request.want(name, entry), []).append(name)
            return request, names, request.plan(self._batch_nbytes)

        request, names, batches = await self.in_worker(prepare)
        window = Window(batches, self._resources.budget.limit // 2)
        async with (
            self._holding(request),
            self._started(
                batches, request.materializer, delivery.progress, window.gate, window.mark_done
            ) as transfer,
            aclosing(window.targets(transfer)) as finished,
        ):
            async for target in finished:
                for name in names[target]:
                    yield name, request.result(target)
                    self._check_open()
                target.tensor = None
            await asyncio.shield(transfer)

    async def check(self, entries: Sequence[tuple[str, TensorEntry]], progress: Progress) -> None:
        """Fetch and verify, making no tensors."""

        def prepare() -> list[Batch]:
            unique = {entry: Target(name, entry, entry.dtype) for name, entry in entries}
            return plan(unique.values(), self._batch_nbytes)

        await self._run(await self.in_worker(prepare), None, progress)

    @asynccontextmanager
    async def _holding(self, request: "Request") -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            if self._closed:  # its workers may be gone
                request.drop_tensors()
            else:
                await self._resources.workers.finish(request.drop_tensors)
            raise

    async def _run(
        self, batches: Sequence[Batch], materializer: Materializer | None, progress: Progress
    ) -> None:
        async with self._started(batches, materializer, progress) as transfer:
            await asyncio.wait([transfer])
            transfer.result()

    @asynccontextmanager
    async def _started(
        self,
        batches: Sequence[Batch],
        materializer: Materializer | None,
        progress: Progress,
        gate: Callable[[Batch], Awaitable[None]] | None = None,
        on_done: Callable[[Batch], None] = lambda batch: None,
    ) -> AsyncIterator[asyncio.Task[None]]:
        """A transfer as a task, so that closing the checkpoint can stop it."""

        async def run() -> None:
            start = time.perf_counter()
            total = sum(batch.data_nbytes for batch in batches)
            async with reporting(progress, total, self._resources.workers) as advance:
                await Transfer(
                    self._opened,
                    batches,
                    materializer,
                    self._resources,
                    verifying=self._verifying,
                    gate=gate,
                    on_done=lambda batch: (advance(batch.data_nbytes), on_done(batch)),  # type: ignore[func-returns-value]
                ).run()
            seconds = time.perf_counter() - start
            _log.info("read %s: %d bytes in %.3f s", redact(self._opened.url), total, seconds)

        self._check_open()
        transfer = asyncio.create_task(run())
        self._transfers.add(transfer)
        transfer.add_done_callback(self._transfers.discard)
        try:
            yield transfer
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and not task.cancelling():  # it was the transfer that was cancelled
                self._check_open()
            raise
        finally:
            await stop([transfer])
