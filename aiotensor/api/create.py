"""`create`, the streaming writer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aiotensor.api.client import AnyClient, locate
from aiotensor.api.options import URL, Checksum, Framework, StorageOptions
from aiotensor.core.errors import error_context
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.tracebacks import clears_frames, clears_frames_context
from aiotensor.core.urls import redact
from aiotensor.format import registry, tree
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.format.native.writer import NativeEncoder
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.blocks import FileProducer
from aiotensor.pipeline.save.commit import Receipt, write_object
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.source import StateSource


@dataclass
class _Addition:
    placements: list[Placement]
    state: "StateSource"
    is_written: asyncio.Future[None] = field(
        default_factory=lambda: asyncio.get_running_loop().create_future()
    )


class Writer:
    """A native file in the making, from `create`."""

    def __init__(
        self, location: Location, save_options: SaveOptions, encoder: NativeEncoder, framework: str
    ) -> None:
        self._location = location
        self._encoder = encoder
        self._framework = framework
        self._tree: dict[str, Tree] = {}
        self._due: asyncio.Queue[_Addition | None] = asyncio.Queue()
        self._turn = asyncio.Lock()
        self._is_started = asyncio.get_running_loop().create_future()
        self._receipt: Receipt | None = None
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
        """Available once the `with` block has ended well."""
        if self._receipt is None:
            raise ValueError("the file has not been published")
        return self._receipt

    @clears_frames
    async def write(self, name: str, tensor: object) -> None:
        """Add a tensor, or any other value that `save` takes. On return it is the caller's again.

        A value that is refused leaves the writer as it was. After any other error, or a
        cancellation, nothing will be published.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        tensor_options = TensorOptions(framework=self._framework)
        workers = self._location.resources.workers
        async with self._turn:
            self._check_running()
            if name in self._tree:
                raise ValueError(f"{name!r} has already been written")
            with error_context(self._location.url):
                state = await workers.run(_state_of, {name: tensor}, tensor_options)
                try:
                    due = _Addition(await workers.run(self._add, state), state)
                    self._due.put_nowait(due)
                    await self._until(due.is_written)
                except BaseException:
                    await cancel_and_wait([self._task])
                    raise

    def _add(self, state: "StateSource") -> list[Placement]:
        self._tree |= state.tree
        entries = (leaf for _, leaf in tree.leaves(state.tree) if isinstance(leaf, TensorEntry))
        return [placement for entry in entries for placement in self._encoder.add(entry)]

    def _check_running(self) -> None:
        if self._task.done():
            if not self._task.cancelled():
                self._task.result()
            raise ValueError(
                "the writer is closed" + ("" if self._receipt else ", and nothing was published")
            )

    async def _until(self, step: asyncio.Future[None]) -> None:
        await asyncio.wait([step, self._task], return_when=asyncio.FIRST_COMPLETED)
        self._check_running()

    async def _chunks(self) -> AsyncGenerator[memoryview]:
        producer = FileProducer(self._encoder, self._location.resources)
        yield memoryview(self._encoder.head(b""))
        self._is_started.set_result(None)
        while due := await self._due.get():
            async with aclosing(producer.data(due.placements, due.state)) as chunks:
                async for chunk in chunks:
                    yield chunk
            due.is_written.set_result(None)
            del due, chunks
        await self._location.resources.workers.run(tree.check_names, self._tree)
        await self._location.resources.workers.run(self._encoder.finish, self._tree)
        yield await producer.tail()

    async def _publish(self) -> None:
        async with self._turn:
            self._check_running()
            self._due.put_nowait(None)
            await asyncio.shield(self._task)
            self._receipt = Receipt(
                redact(self._location.url), self._encoder.size, self._encoder.digest
            )


def _state_of(value: object, tensor_options: TensorOptions) -> "StateSource":
    from aiotensor.tensors.source import StateSource  # imports torch, so only in a worker

    return StateSource(
        value, tensor_options.cuda_context, arrays_are_tensors=tensor_options.framework == "numpy"
    )


@clears_frames_context
async def create(
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    overwrite: bool = True,
    durable: bool = True,
    framework: Framework = "torch",
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> AsyncIterator[Writer]:
    """Write a native file a tensor at a time. It is published only if the block ends well.

    async with aiotensor.create("model.aiot") as writer:
        await writer.write("embed.weight", tensor)
    """
    save_options = SaveOptions(
        metadata, format, key, checksum, None, False, overwrite, durable, None
    )
    TensorOptions(framework=framework)
    async with locate(url, client, storage_options) as location:
        if save_options.format_for(location) is not registry.NATIVE:
            raise ValueError("create writes only .aiot: other formats need all names in advance")
        encoder = await location.resources.workers.run(
            NativeEncoder, await save_options.settings_for(location)
        )
        writer = Writer(location, save_options, encoder, framework)
        try:
            await writer._until(writer._is_started)
            yield writer
            await writer._publish()
        finally:
            await cancel_and_wait([writer._task])
