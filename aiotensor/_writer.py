"""`create`, the streaming writer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aiotensor._client import Access, access
from aiotensor._errors import blaming
from aiotensor._keys import Keys
from aiotensor._options import URL, AnyClient, Checksum, Framework, StorageOptions
from aiotensor._publishing import Receipt, Saving, write_object
from aiotensor._tasks import stop
from aiotensor._tracebacks import forgetful, forgetful_context
from aiotensor._urls import redact
from aiotensor.format import registry, tree
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.format.native.writer import NativeEncoder
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.saving import Staging

if TYPE_CHECKING:
    from aiotensor.pipeline.state import State


@dataclass
class _Addition:
    placements: list[Placement]
    state: "State"
    is_written: asyncio.Future[None] = field(
        default_factory=lambda: asyncio.get_running_loop().create_future()
    )


class Writer:
    """A native file in the making, from `create`."""

    def __init__(self, way: Access, saving: Saving, encoder: NativeEncoder, framework: str) -> None:
        self._way = way
        self._encoder = encoder
        self._framework = framework
        self._tree: dict[str, Tree] = {}
        self._due: asyncio.Queue[_Addition | None] = asyncio.Queue()
        self._turn = asyncio.Lock()
        self._is_started = asyncio.get_running_loop().create_future()
        self._receipt: Receipt | None = None
        self._task = asyncio.create_task(
            write_object(
                way,
                way.url,
                self._chunks(),
                size=None,
                overwrite=saving.overwrite,
                durable=saving.durable,
            )
        )

    @property
    def receipt(self) -> Receipt:
        """Available once the `with` block has ended well."""
        if self._receipt is None:
            raise ValueError("the file has not been published")
        return self._receipt

    @forgetful
    async def write(self, name: str, tensor: object) -> None:
        """Add a tensor, or any other value that `save` takes. On return it is the caller's again.

        A value that is refused leaves the writer as it was. After any other error, or a
        cancellation, nothing will be published.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        delivery = Delivery(framework=self._framework)
        workers = self._way.resources.workers
        async with self._turn:
            self._check_running()
            if name in self._tree:
                raise ValueError(f"{name!r} has already been written")
            with blaming(self._way.url):
                state = await workers.run(_state_of, {name: tensor}, delivery)
                try:
                    due = _Addition(await workers.run(self._add, state), state)
                    self._due.put_nowait(due)
                    await self._until(due.is_written)
                except BaseException:
                    await stop([self._task])
                    raise

    def _add(self, state: "State") -> list[Placement]:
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
        staging = Staging(self._encoder, self._way.resources)
        yield memoryview(self._encoder.head(b""))
        self._is_started.set_result(None)
        while due := await self._due.get():
            async with aclosing(staging.data(due.placements, due.state)) as chunks:
                async for chunk in chunks:
                    yield chunk
            due.is_written.set_result(None)
            del due, chunks
        await self._way.resources.workers.run(tree.check_names, self._tree)
        await self._way.resources.workers.run(self._encoder.finish, self._tree)
        yield await staging.tail()

    async def _publish(self) -> None:
        async with self._turn:
            self._check_running()
            self._due.put_nowait(None)
            await asyncio.shield(self._task)
            self._receipt = Receipt(redact(self._way.url), self._encoder.size, self._encoder.digest)


def _state_of(value: object, delivery: Delivery) -> "State":
    from aiotensor.pipeline.state import State  # imports torch, so only in a worker

    return State(value, delivery.caller, arrays_are_tensors=delivery.framework == "numpy")


@forgetful_context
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
    saving = Saving(metadata, format, key, checksum, None, False, overwrite, durable, None)
    Delivery(framework=framework)
    async with access(url, client, storage_options) as way:
        if saving.format_for(way) is not registry.NATIVE:
            raise ValueError("create writes only .aiot: other formats need all names in advance")
        encoder = await way.resources.workers.run(NativeEncoder, await saving.settings_for(way))
        writer = Writer(way, saving, encoder, framework)
        try:
            await writer._until(writer._is_started)
            yield writer
            await writer._publish()
        finally:
            await stop([writer._task])
