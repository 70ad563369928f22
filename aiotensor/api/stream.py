"""The tensors of a transfer, one at a time.

A class, as nested async generators close in no set order when they are collected.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.tracebacks import clears_frames
from aiotensor.pipeline.load.read_ahead import ReadAhead
from aiotensor.pipeline.load.request import Target
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest


class Stream:
    """An async iterator of `(name, tensor)`. Closing or dropping it stops the transfer."""

    def __init__(
        self,
        session: ReadSession,
        build_request: Callable[[], "TensorRequest"],
        progress: Progress,
        read_ahead_nbytes: int,
        *,
        in_given_order: bool = False,
    ) -> None:
        self._session = session
        self._build_request = build_request
        self._progress = progress
        self._read_ahead_nbytes = read_ahead_nbytes
        self._in_given_order = in_given_order
        self._running: tuple[TensorRequest, ReadAhead, asyncio.Task[None]] | None = None
        self._due: deque[tuple[Target, str]] = deque()
        self._turn = asyncio.Lock()
        self._has_ended = self._has_failed = False

    def __aiter__(self) -> Self:
        return self

    @clears_frames
    async def __anext__(self) -> tuple[str, Any]:
        async with self._turn:
            try:
                return await self._next()
            except BaseException as error:
                self._has_failed |= not isinstance(error, StopAsyncIteration)
                await self.aclose()
                raise

    async def _next(self) -> tuple[str, Any]:
        if self._has_failed:  # or a loop that tries again would take this for the end of the file
            raise ValueError("the stream was closed by an error or a cancellation")
        if self._has_ended:
            raise StopAsyncIteration
        self._session.check_open()
        request, read_ahead, transfer = self._running or await self._start()
        if not self._due:
            await asyncio.sleep(0)  # a consumer that never waits would starve the loop
            target = await read_ahead.next_target(transfer)
            if target is None:
                await asyncio.wait([transfer])
            if target is None or not target.is_ready:
                self._session.check_open()
                if not transfer.cancelled():
                    transfer.result()
                raise StopAsyncIteration
            self._due += [(target, name) for name in request.names_of(target)]
        self._session.check_open()
        if self._has_ended:
            raise StopAsyncIteration
        target, name = self._due.popleft()
        tensor = request.result(target, name)
        if not self._due:
            request.release(target)
        return name, tensor

    async def _start(self) -> tuple["TensorRequest", ReadAhead, asyncio.Task[None]]:
        request = await self._session.run_in_worker(self._build_request)
        await self._session.plan(request, in_given_order=self._in_given_order)
        targets = await self._session.run_in_worker(request.targets_in_order)
        read_ahead = ReadAhead(targets, self._read_ahead_nbytes)
        transfer = self._session.start_transfer(request, self._progress, read_ahead)
        transfer.add_done_callback(read_ahead.notify)
        self._running = request, read_ahead, transfer
        return self._running

    async def aclose(self) -> None:
        self._has_ended = True
        running, self._running = self._running, None
        if running:
            try:
                await cancel_and_wait([running[2]])
            finally:
                await self._session.drop(running[0])

    def __del__(self) -> None:
        if self._running:
            transfer = self._running[2]
            with suppress(RuntimeError):  # the loop is closed
                transfer.get_loop().call_soon_threadsafe(_abandon, transfer)


def _abandon(transfer: asyncio.Task[None]) -> None:
    if not transfer.cancel() and not transfer.cancelled():
        transfer.exception()  # marks it as seen: it is about tensors that nobody asked for
