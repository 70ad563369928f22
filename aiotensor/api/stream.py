"""`Stream`, which hands out the tensors of a transfer one at a time.

It is a class rather than an async generator, because nested async generators are closed in no
fixed order when they are garbage collected.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from aiotensor.core.calls import public_call
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.pipeline.load.read_ahead import ReadAhead
from aiotensor.pipeline.load.request import Target
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest


class _Running(NamedTuple):
    """The state of a stream whose transfer has started."""

    request: "TensorRequest"
    read_ahead: ReadAhead
    transfer: asyncio.Task[None]


class Stream:
    """An async iterator of `(name, tensor)`. Closing or dropping it stops the transfer.

    The first iteration calls `build_request` in a worker and starts the transfer, which reads about
    `read_ahead_nbytes` ahead of the consumer. Tensors come in file order, or with `in_given_order`
    in the order of the request. The stream keeps `owner` alive, because dropping a checkpoint
    closes its session.
    """

    def __init__(
        self,
        session: ReadSession,
        build_request: Callable[[], "TensorRequest"],
        progress: Progress,
        read_ahead_nbytes: int,
        *,
        in_given_order: bool = False,
        owner: object = None,
    ) -> None:
        self._owner = owner
        self._session = session
        self._build_request = build_request
        self._progress = progress
        self._read_ahead_nbytes = read_ahead_nbytes
        self._in_given_order = in_given_order
        self._running: _Running | None = None
        # The names that are left to hand out of the current target. A tied tensor has several.
        self._ready: deque[tuple[Target, str]] = deque()
        self._lock = asyncio.Lock()
        self._has_ended = self._has_failed = False

    def __aiter__(self) -> Self:
        return self

    @public_call
    async def __anext__(self) -> tuple[str, Any]:
        async with self._lock:
            try:
                return await self._next()
            except BaseException as error:
                if not isinstance(error, StopAsyncIteration):
                    self._has_failed = True
                await self.aclose()
                raise

    async def _next(self) -> tuple[str, Any]:
        if self._has_failed:
            # StopAsyncIteration would tell a caller that retries that it has seen every tensor.
            raise ValueError("the stream was closed by an error or a cancellation")
        if self._has_ended:
            raise StopAsyncIteration
        self._session.check_open()
        request, read_ahead, transfer = self._running or await self._start()
        if not self._ready:
            await asyncio.sleep(0)  # a consumer that never waits would starve the loop
            target = await read_ahead.next_target(transfer)
            if target is None:
                await asyncio.wait([transfer])
            if target is None or not target.is_ready:
                # The transfer has ended. If it failed, raise its error.
                self._session.check_open()
                if not transfer.cancelled():
                    transfer.result()
                raise StopAsyncIteration
            self._ready += [(target, name) for name in request.names_of(target)]
        # Another task may have closed the checkpoint or the stream during the waits above.
        self._session.check_open()
        if self._has_ended:
            raise StopAsyncIteration
        target, name = self._ready.popleft()
        tensor = request.result(target, name)
        if not self._ready:
            request.release(target)
        return name, tensor

    async def _start(self) -> _Running:
        request = await self._session.run_in_worker(self._build_request)
        await self._session.plan(request, in_given_order=self._in_given_order)
        targets = await self._session.run_in_worker(request.targets_in_order)
        read_ahead = ReadAhead(targets, self._read_ahead_nbytes)
        transfer = self._session.start_transfer(request, self._progress, read_ahead)
        transfer.add_done_callback(read_ahead.notify)
        self._running = _Running(request, read_ahead, transfer)
        return self._running

    async def aclose(self) -> None:
        """Stop the transfer, wait for it to end, and free the tensors that were read ahead."""
        self._has_ended = True
        running, self._running = self._running, None
        if running:
            try:
                await cancel_and_wait([running.transfer])
            finally:
                await self._session.drop(running.request)

    def __del__(self) -> None:
        """Cancel the transfer without waiting. The collector may call this on any thread."""
        if self._running:
            transfer = self._running.transfer
            with suppress(RuntimeError):  # the loop is closed
                transfer.get_loop().call_soon_threadsafe(_abandon, transfer)


def _abandon(transfer: asyncio.Task[None]) -> None:
    """Cancel the transfer of a dropped stream. Runs on the event loop."""
    if not transfer.cancel() and not transfer.cancelled():
        # Keep asyncio from logging an error that concerns tensors which nobody asked for.
        transfer.exception()
