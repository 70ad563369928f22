"""`save` and `start_save`."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from aiotensor._client import access
from aiotensor._errors import blaming
from aiotensor._keys import Keys
from aiotensor._options import (
    URL,
    AnyClient,
    Checksum,
    Framework,
    Rename,
    Select,
    StorageOptions,
    Transform,
)
from aiotensor._publishing import Receipt, Saving, publish
from aiotensor._tasks import run_all, stop
from aiotensor._tracebacks import forgetful
from aiotensor.drivers.options import check_flags
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    from aiotensor.pipeline.state import State

_running: set[asyncio.Task[Receipt]] = set()  # a loop holds its tasks only weakly


@forgetful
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
    saving = Saving(
        metadata, format, key, checksum, max_shard_bytes, prune, overwrite, durable, progress
    )
    take = _taking(state, non_persistent, flat, select, rename, transform, framework)
    return await _save([take], url, saving, client, storage_options)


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
        await stop([self._task])


@forgetful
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
    saving = Saving(
        metadata, format, key, checksum, max_shard_bytes, prune, overwrite, durable, progress
    )
    take = _taking(state, non_persistent, flat, select, rename, transform, framework)
    copied = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(_save([take], url, saving, client, storage_options, copied))
    _running.add(task)
    task.add_done_callback(_running.discard)
    try:
        await asyncio.wait([task, copied], return_when=asyncio.FIRST_COMPLETED)
    except BaseException:
        await stop([task])
        raise
    if not copied.done():
        task.result()
    return PendingSave(task)


def _taking(
    state: object,
    non_persistent: bool,
    flat: bool,
    select: Select,
    rename: Rename,
    transform: Transform,
    framework: str,
) -> Callable[[], "State"]:
    check_flags(non_persistent=non_persistent, flat=flat)
    delivery = Delivery(framework=framework, transform=transform)
    return partial(_take, state, delivery, non_persistent, flat, select, rename)


def _take(*arguments: object) -> "State":
    from aiotensor import _saved_state  # imports torch, so only in a worker

    return _saved_state.take(*arguments)  # type: ignore[arg-type]


@forgetful
async def _save(
    takes: list[Callable[[], "State"]],
    url: URL,
    saving: Saving,
    client: AnyClient,
    storage_options: StorageOptions,
    copied: asyncio.Future[None] | None = None,
) -> Receipt:
    """`takes` is emptied, so that a save in the background does not hold the caller's tensors."""
    async with access(url, client, storage_options) as way:
        saving.format_for(way)
        workers = way.resources.workers
        with blaming(way.url):
            state = await workers.run(takes.pop())
            if copied:
                await run_all(workers.run(state.snapshot, group) for group in state.groups())
                copied.set_result(None)
        return await publish(way, saving, state)
