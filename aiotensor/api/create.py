"""`create` and `Writer`, which write an .aiot file one tensor at a time.

A driver writes an object by pulling chunks from a generator, but the caller pushes tensors. A queue
connects the two. One task runs the driver's write for the whole life of the writer. `Writer.write`
queues a tensor and waits until the task has consumed it. None on the queue ends the data: the task
then writes the index, and the driver publishes the file. Cancelling the task publishes nothing.

The file is published only if every call of `write` has either succeeded or been refused.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from aiotensor.api.client import AnyClient, locate
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, Checksum, Framework, StorageOptions
from aiotensor.core.calls import public_call, public_context_manager
from aiotensor.core.errors import LimitError, error_context
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.urls import without_secrets
from aiotensor.drivers.base import Buffers
from aiotensor.format import registry, tree
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.format.native.writer import NativeEncoder
from aiotensor.pipeline.keys import Keys, Sign
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.blocks import FileProducer
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.pipeline.save.objects import write_object
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.source import StateSource

_P = ParamSpec("_P")

REFUSALS = (TypeError, ValueError, LimitError)
"""The errors with which `write` refuses a name or a value, and leaves the writer usable."""


@dataclass
class _PendingWrite:
    """The tensors of one `Writer.write` call, and their places in the file."""

    placements: list[Placement]
    state: StateSource
    written: asyncio.Future[None] = field(
        default_factory=lambda: asyncio.get_running_loop().create_future()
    )


class _CountingMethod(partial[Coroutine[Any, Any, None]]):
    """An async method of `Writer` that counts a call at the moment when it is made.

    It is a `partial` because `inspect` and `unittest.mock` then still see a coroutine function.
    """

    def __get__(self, writer: Writer | None, owner: type | None = None) -> Any:
        return self if writer is None else MethodType(self, writer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, None]:
        args[0]._unstarted_writes += 1
        return self.func(*args, **kwargs)


def _counts_until_started(
    method: Callable[Concatenate[Writer, _P], Coroutine[Any, Any, None]],
) -> Callable[Concatenate[Writer, _P], Coroutine[Any, Any, None]]:
    """Count a call from the moment it is made, not from its first step.

    A task that is cancelled before its first step runs none of its coroutine's code.
    """

    @public_call
    @wraps(method)
    async def write(writer: Writer, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        writer._unstarted_writes -= 1
        await method(writer, *args, **kwargs)

    return wraps(method)(_CountingMethod(write))


class Writer:
    """An .aiot file that is being written, from `create`.

    Concurrent calls of `write` run one after another.
    """

    def __init__(
        self, location: Location, save_options: SaveOptions, encoder: NativeEncoder, framework: str
    ) -> None:
        self._location = location
        self._encoder = encoder
        self._framework = framework
        self._tree: dict[str, Tree] = {}
        self._queue: asyncio.Queue[_PendingWrite | None] = asyncio.Queue()
        self._lock = asyncio.Lock()
        self._started = asyncio.get_running_loop().create_future()
        self._receipt: Receipt | None = None
        self._unstarted_writes = self._meta_nbytes = 0
        self._has_failed = False
        self._task = asyncio.create_task(
            write_object(
                location,
                location.url,
                self._chunks(),
                size=None,
                overwrite=save_options.overwrite,
                durable=save_options.durable,
            )
        )

    @property
    def receipt(self) -> Receipt:
        """The `Receipt` of the file, available once the `with` block has ended without an error.

        Raises:
            ValueError: The file has not been published.
        """
        if self._receipt is None:
            raise ValueError("the file has not been published")
        return self._receipt

    @_counts_until_started
    async def write(self, name: str, tensor: object) -> None:
        """Add a tensor to the file.

        When the call returns, the caller may change or free the tensor. For that reason, tensors
        from different calls are never tied.

        If the name or the value is refused, the writer stays usable. After any other error, or a
        cancellation, nothing will be published.

        Args:
            name: The key of the value in the saved dict. Each name can be written once.
            tensor: A tensor, or any other value or tree that `save` can store.

        Raises:
            TypeError, ValueError: The name or the value is refused, or the writer is closed.
            TransportError: The store failed or was out of reach.

        Example:
            async with aiotensor.create("model.aiot") as writer:
                await writer.write("weight", torch.ones(4, 8))
                await writer.write("config", {"layers": 1})
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        try:
            async with self._lock:
                self._check_running()
                if name in self._tree:
                    raise ValueError(f"{name!r} has already been written")
                with error_context(self._location.url):
                    await self._write(name, tensor)
        except BaseException as error:
            self._has_failed |= not isinstance(error, REFUSALS)
            if self._has_failed:
                await cancel_and_wait([self._task])
            raise

    async def _write(self, name: str, tensor: object) -> None:
        workers = self._location.resources.workers
        tensor_options = TensorOptions(framework=self._framework)
        state = await workers.run(self._source_for, {name: tensor}, tensor_options)
        try:
            pending = _PendingWrite(await workers.run(self._place, state), state)
            self._queue.put_nowait(pending)
            await self._wait_for(pending.written)
        except BaseException:  # the index may already list the tensor
            self._has_failed = True
            raise

    def _source_for(self, value: object, tensor_options: TensorOptions) -> StateSource:
        """Describe the value, or refuse it. Runs in a worker, because it imports torch."""
        from aiotensor.tensors.source import StateSource
        from aiotensor.tensors.state_limits import check_meta_nbytes

        is_numpy = tensor_options.framework == "numpy"
        state = StateSource(value, tensor_options.cuda_context, arrays_are_tensors=is_numpy)
        entries = {leaf for _, leaf in tree.leaves(state.tree) if isinstance(leaf, TensorEntry)}
        meta_nbytes = self._meta_nbytes + sum(entry.nbytes for entry in entries if entry.is_meta)
        check_meta_nbytes(meta_nbytes)
        self._meta_nbytes = meta_nbytes
        return state

    def _place(self, state: StateSource) -> list[Placement]:
        """Add the values to the tree, and place their tensors in the file. Runs in a worker."""
        self._tree |= state.tree
        entries = (leaf for _, leaf in tree.leaves(state.tree) if isinstance(leaf, TensorEntry))
        return [placement for entry in entries for placement in self._encoder.add(entry)]

    def _check_running(self) -> None:
        """Raise if writing has ended: the task's own error if it failed, otherwise ValueError."""
        if self._task.done() and not self._task.cancelled():
            self._task.result()
        if self._receipt:
            raise ValueError("the writer is closed")
        if self._task.done() or self._has_failed:
            raise ValueError("the writer is closed, and nothing was published")

    async def _wait_for(self, step: asyncio.Future[None]) -> None:
        """Wait until the writing task completes `step`. Raise if the task ends instead."""
        await asyncio.wait([step, self._task], return_when=asyncio.FIRST_COMPLETED)
        self._check_running()

    async def _chunks(self) -> AsyncGenerator[Buffers]:
        """Yield the bytes of the file: the header, each queued tensor, and then the index."""
        producer = FileProducer(self._encoder, self._location.resources)
        yield memoryview(self._encoder.head(b""))
        self._started.set_result(None)
        while pending := await self._queue.get():
            async with aclosing(producer.blocks(pending.placements, pending.state)) as chunks:
                async for chunk in chunks:
                    yield chunk
            pending.written.set_result(None)
            del pending, chunks  # so that the caller's tensor is not held until the next write
        await self._location.resources.workers.run(tree.check_names, self._tree)
        await self._location.resources.workers.run(self._encoder.finish, self._tree)
        async with aclosing(producer.ending()) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _publish(self) -> None:
        await asyncio.sleep(0)  # a write that was only just made a task takes its place in line
        async with self._lock:
            self._check_running()
            if self._unstarted_writes:
                raise ValueError("a write was cancelled or never awaited, so nothing was published")
            self._queue.put_nowait(None)
            await asyncio.wait([self._task])
            if self._task.cancelled():
                self._check_running()
            self._task.result()
            self._receipt = Receipt(
                without_secrets(self._location.url), self._encoder.size, self._encoder.digest
            )


@with_option_docs
@public_context_manager
async def create(
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    files: Mapping[str, bytes] | None = None,
    format: str | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    compress: bool = False,
    sign: Sign = None,
    overwrite: bool = True,
    durable: bool = True,
    framework: Framework = "torch",
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> AsyncIterator[Writer]:
    """Write an .aiot file one tensor at a time, for models that are larger than memory.

    Use it as a context manager. The file is published only if the block ends without an error.
    Until then, the previous checkpoint at `url` stays as it was.

    Args:
        format: Only "aiot" is possible, because the other formats need all names in advance.
            Pass it if the suffix of `url` belongs to another format.

    Yields:
        A `Writer`. After the block, its `receipt` describes the file.

    Raises:
        AlreadyExistsError: The destination exists, and `overwrite` is false.
        AccessError: The store refused the credentials or the write.
        TransportError: The store failed or was out of reach. If it has no room, the error
            is a `StoreFullError`.
        TypeError, ValueError: An argument is wrong, or a write in the block was cancelled.

    Example:
        async with aiotensor.create("model.aiot") as writer:
            for number in range(3):
                await writer.write(f"layers.{number}.weight", torch.randn(64, 64))
        print(writer.receipt.digest)
    """
    save_options = SaveOptions(
        metadata,
        format,
        key,
        checksum,
        None,
        False,
        overwrite,
        durable,
        None,
        files,
        compress,
        sign,
    )
    TensorOptions(framework=framework)  # rejects an unknown framework before anything is written
    async with locate(url, client, storage_options) as location:
        if save_options.format_for(location) is not registry.NATIVE:
            raise ValueError("create writes only .aiot: other formats need all names in advance")
        encoder = await location.resources.workers.run(
            NativeEncoder, await save_options.settings_for(location)
        )
        writer = Writer(location, save_options, encoder, framework)
        try:
            await writer._wait_for(writer._started)
            yield writer
            await writer._publish()
        finally:
            await cancel_and_wait([writer._task])
