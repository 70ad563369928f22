"""`save` and `start_save`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiotensor.api.client import AnyClient, locate
from aiotensor.api.options import URL, Checksum, Framework, StorageOptions, Transform
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import error_context
from aiotensor.core.tasks import cancel_and_wait, run_all
from aiotensor.core.tracebacks import clears_frames
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.save.commit import Receipt, publish
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.pipeline.selection import Rename, Select, Selection
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.source import StateSource

_running: set[asyncio.Task[Receipt]] = set()  # a loop holds its tasks only weakly


@clears_frames
async def save(
    state: object,
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    max_shard_bytes: int | None = None,
    prune: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    non_persistent: bool = False,
    flat: bool = False,
    select: Select = None,
    rename: Rename = None,
    transform: Transform = None,
    framework: Framework = "torch",
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Receipt:
    """Store a module, or a tree of tensors and plain values, all or nothing.

    What cannot be stored is refused, by its path, before anything is written. A save that fails,
    is cancelled or is killed leaves what was at `url` as it was. The tensors must not be changed
    until it returns; `SourceChangedError` reports the changes that torch keeps count of.

        receipt = await aiotensor.save(model, "model.aiot")
    """
    save_options = SaveOptions(
        metadata, format, key, checksum, max_shard_bytes, prune, overwrite, durable, progress
    )
    tensor_options = TensorOptions(framework=framework, transform=transform)
    save_input = _SaveInput(
        state, Selection(select, None, rename, flat), tensor_options, non_persistent
    )
    return await _save(save_input, url, save_options, client, storage_options)


def outcome(task: asyncio.Task[Receipt]) -> Receipt:
    if task.cancelled():  # a CancelledError would pass for the waiter's own
        raise ValueError("the save was cancelled")
    return task.result()


class PendingSave:
    """A save that goes on in the background. Wait for it before the loop ends."""

    def __init__(self, task: asyncio.Task[Receipt]) -> None:
        self._task = task

    def done(self) -> bool:
        return self._task.done()

    async def wait(self) -> Receipt:
        """Give the receipt, or raise what the save raised. Cancelling this leaves it running."""
        await asyncio.wait([self._task])
        return outcome(self._task)

    async def cancel(self) -> None:
        """Stop the save, unless it has ended, and wait for its clean-up."""
        await cancel_and_wait([self._task])


@clears_frames
async def start_save(
    state: object,
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    max_shard_bytes: int | None = None,
    prune: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    non_persistent: bool = False,
    flat: bool = False,
    select: Select = None,
    rename: Rename = None,
    transform: Transform = None,
    framework: Framework = "torch",
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> PendingSave:
    """As `save`, but return once the state has been copied to the host, and may be changed.

    pending = await aiotensor.start_save(model, "model.aiot")
    optimizer.step()
    receipt = await pending.wait()
    """
    save_options = SaveOptions(
        metadata, format, key, checksum, max_shard_bytes, prune, overwrite, durable, progress
    )
    tensor_options = TensorOptions(framework=framework, transform=transform)
    save_input = _SaveInput(
        state, Selection(select, None, rename, flat), tensor_options, non_persistent
    )
    copied = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(
        _save(save_input, url, save_options, client, storage_options, copied)
    )
    _running.add(task)
    task.add_done_callback(_running.discard)
    try:
        await asyncio.wait([task, copied], return_when=asyncio.FIRST_COMPLETED)
    except BaseException:
        await cancel_and_wait([task])
        raise
    if not copied.done():
        task.result()
    return PendingSave(task)


@dataclass
class _SaveInput:
    """The caller's state, and the options that say which of it to save."""

    state: object
    selection: Selection
    tensor_options: TensorOptions
    non_persistent: bool

    def __post_init__(self) -> None:
        check_flags(non_persistent=self.non_persistent, flat=self.selection.flat)

    def take_source(self) -> "StateSource":
        """Hand the state over, so that a background save does not keep the caller's tensors."""
        from aiotensor.tensors import select_state  # imports torch, so only in a worker

        state, self.state = self.state, None
        return select_state.source_for(
            state, self.selection, self.tensor_options, self.non_persistent
        )


@clears_frames
async def _save(
    save_input: _SaveInput,
    url: URL,
    save_options: SaveOptions,
    client: AnyClient,
    storage_options: StorageOptions,
    copied: asyncio.Future[None] | None = None,
) -> Receipt:
    async with locate(url, client, storage_options) as location:
        save_options.format_for(location)
        workers = location.resources.workers
        with error_context(location.url):
            state = await workers.run(save_input.take_source)
            if copied:
                await run_all(workers.run(state.snapshot, group) for group in state.groups())
                copied.set_result(None)
        return await publish(location, save_options, state)
