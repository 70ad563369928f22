"""`save` and `start_save`, which write a module or a tree of tensors as a checkpoint."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, describe_url, locate
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, Checksum, DType, Framework, StorageOptions, Transform
from aiotensor.api.pending import PendingSave
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import error_context
from aiotensor.core.sizes import Size
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.core.threads import ThreadPool
from aiotensor.pipeline.keys import Keys, Sign
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.save.commit import Receipt, publish
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.pipeline.selection import Rename, Select, Selection
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.source import SnapshotMemory, StateSource


@with_option_docs
@public_call
async def save(
    state: object,
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    files: Mapping[str, bytes] | None = None,
    format: str | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    compress: bool = False,
    base: str | os.PathLike[str] | None = None,
    sign: Sign = None,
    max_shard_bytes: Size | None = None,
    prune: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    non_persistent: bool = False,
    flat: bool = False,
    select: Select = None,
    rename: Rename = None,
    transform: Transform = None,
    dtype: DType = None,
    framework: Framework = "torch",
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Receipt:
    """Save a module, or a tree of tensors and other values, all or nothing.

    A value that cannot be stored is refused before anything is written, and the error names its
    path. A save that fails, is cancelled or is killed leaves the previous checkpoint at `url` as it
    was. If that happens during its last step, it may still be published, but only whole.

    Do not change the tensors until the call returns. Some changes raise `SourceChangedError`, but
    fused optimizers and writes through `.data` go unnoticed. To keep training during a save, use
    `start_save`.

    Returns:
        A `Receipt` with the URL, the size and the digest of the checkpoint.

    Raises:
        AlreadyExistsError: The destination exists, and `overwrite` is false.
        AccessError: The store refused the credentials or the write.
        TransportError: The store failed or was out of reach. If it has no room, the error
            is a `StoreFullError`.
        SourceChangedError: A tensor was changed during the save.
        LimitError: The checkpoint would exceed a limit in docs/formats.md.
        TypeError, ValueError: An argument is wrong, or the format cannot hold a value.

    Example:
        model = torch.nn.Linear(8, 4)
        receipt = await aiotensor.save(model, "model.aiot", metadata={"step": "7"})
        print(receipt.nbytes, receipt.digest)
    """
    save_options = SaveOptions(
        metadata,
        format,
        key,
        checksum,
        max_shard_bytes,
        prune,
        overwrite,
        durable,
        progress,
        files,
        compress,
        sign,
        base,
    )
    tensor_options = TensorOptions(dtype=dtype, framework=framework, transform=transform)
    save_input = SaveInput(
        state, Selection(select, None, rename, flat), tensor_options, non_persistent
    )
    return await _save(save_input, url, save_options, client, storage_options)


@with_option_docs
@public_call
async def start_save(
    state: object,
    url: URL,
    *,
    metadata: Mapping[str, str] | None = None,
    files: Mapping[str, bytes] | None = None,
    format: str | None = None,
    key: Keys = None,
    checksum: Checksum = "xxh3",
    compress: bool = False,
    base: str | os.PathLike[str] | None = None,
    sign: Sign = None,
    max_shard_bytes: Size | None = None,
    prune: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    non_persistent: bool = False,
    flat: bool = False,
    select: Select = None,
    rename: Rename = None,
    transform: Transform = None,
    dtype: DType = None,
    framework: Framework = "torch",
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> PendingSave:
    """Copy the state to host memory, and then save the copy in the background.

    The call returns as soon as the copy is complete, and the caller may then change the state. The
    copy does not count against the client's budget. GPU tensors are copied to pinned memory, which
    torch keeps for reuse after the save. In all other ways, this is like `save`.

    Wait for one save before starting the next to the same URL. Otherwise the older save may finish
    last. A save that fails while nobody calls `wait`, or that the end of the event loop cuts short,
    issues an `AiotensorWarning`.

    Returns:
        A `PendingSave`. Its `wait` method returns the receipt, or raises the errors that
        occur in the background, such as those of the store.

    Raises:
        SourceChangedError: A tensor was changed while it was being copied.
        TypeError, ValueError: An argument is wrong, or a value cannot be stored.

    Example:
        model = torch.nn.Linear(8, 4)
        pending = await aiotensor.start_save(model, "model.aiot")
        torch.nn.init.zeros_(model.weight)  # does not affect the checkpoint
        receipt = await pending.wait()
    """
    save_options = SaveOptions(
        metadata,
        format,
        key,
        checksum,
        max_shard_bytes,
        prune,
        overwrite,
        durable,
        progress,
        files,
        compress,
        sign,
        base,
    )
    tensor_options = TensorOptions(dtype=dtype, framework=framework, transform=transform)
    save_input = SaveInput(
        state, Selection(select, None, rename, flat), tensor_options, non_persistent
    )
    saving = partial(_save, save_input, url, save_options, client, storage_options)
    return await start_in_background(saving, describe_url(url))


async def start_in_background(
    saving: Callable[[asyncio.Future[None]], Coroutine[Any, Any, Receipt]], description: str
) -> PendingSave:
    """Start a save as a task, and wait until it resolves its argument, after its snapshot."""
    snapshot_taken = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(saving(snapshot_taken))
    try:
        await asyncio.wait([task, snapshot_taken], return_when=asyncio.FIRST_COMPLETED)
    except BaseException:
        await cancel_and_wait([task])
        raise
    if not snapshot_taken.done():
        task.result()  # the save failed before the snapshot, so this raises its error
    return PendingSave(task, description)


@dataclass
class SaveInput:
    """The caller's state, and the options that say which parts of it to save."""

    state: object
    selection: Selection
    tensor_options: TensorOptions
    non_persistent: bool

    def __post_init__(self) -> None:
        check_flags(non_persistent=self.non_persistent, flat=self.selection.flat)

    async def take_source(self, workers: ThreadPool) -> StateSource:
        """Return the tensors to save, and drop the reference to the state.

        Dropping it ensures that a background save does not keep the caller's tensors alive.
        """
        return await workers.run(self.tensor_options.cuda_context.run, self._take_source)

    async def take_snapshot(self, workers: ThreadPool, memory: SnapshotMemory) -> StateSource:
        """Like `take_source`, but the result is a copy in `memory`."""
        source = await self.take_source(workers)
        await source.snapshot(memory, workers)
        return source

    def _take_source(self) -> StateSource:
        from aiotensor.tensors import select_state  # imports torch, so only in a worker

        state, self.state = self.state, None
        return select_state.source_for(
            state, self.selection, self.tensor_options, self.non_persistent
        )


@public_call
async def _save(
    save_input: SaveInput,
    url: URL,
    save_options: SaveOptions,
    client: AnyClient,
    storage_options: StorageOptions,
    snapshot_taken: asyncio.Future[None] | None = None,
) -> Receipt:
    """Run a save. With `snapshot_taken`, copy the tensors first and then resolve that future."""
    async with locate(url, client, storage_options) as location:
        save_options.format_for(location)
        workers = location.resources.workers
        with error_context(location.url):
            if snapshot_taken:
                state = await save_input.take_snapshot(workers, {})
                snapshot_taken.set_result(None)
            else:
                state = await save_input.take_source(workers)
        return await publish(location, save_options, state)
