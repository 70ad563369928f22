"""`CheckpointManager`, which saves the steps of a training run, and loads them again."""

from __future__ import annotations

import asyncio
import logging
import operator
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aiotensor.api.client import AnyClient, Client, describe_url, locate
from aiotensor.api.commit_lock import Lock
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.load import load
from aiotensor.api.load_into import LoadReport, load_into
from aiotensor.api.open import open as open_checkpoint
from aiotensor.api.options import Checksum, DType, StorageOptions
from aiotensor.api.pending import PendingSave
from aiotensor.api.save import SaveInput, start_in_background
from aiotensor.core import urls
from aiotensor.core.calls import public_call
from aiotensor.core.checks import checked_count, checked_seconds
from aiotensor.core.errors import TransportError
from aiotensor.core.threads import ThreadPool
from aiotensor.core.warnings import warn
from aiotensor.format import limits
from aiotensor.pipeline.keys import Keys, Sign, Trust
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.pipeline.selection import Selection
from aiotensor.runs.folder import RunFolder, checked_step, step_name
from aiotensor.runs.reading import newest_step, read_step
from aiotensor.runs.save_queue import SaveQueue
from aiotensor.runs.writing import StepWriter
from aiotensor.tensors.options import TensorOptions, current_cuda_context

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from aiotensor.runs.ranks import RunRanks

T = TypeVar("T")

_MAX_SNAPSHOTS = 2  # one that is being written, and one that waits

_log = logging.getLogger("aiotensor")


@with_option_docs
class CheckpointManager:
    """Saves the steps of a training run to a folder, keeps the last few, and loads them.

    A run has one writer, and any number of readers. Use the manager as a context manager, or close
    it. Either waits for the saves that are still running, even after an error.

    Args:
        folder: The run's folder: a local path, or a URL such as `s3://bucket/run`. Readers can
            also use an HTTP URL that serves the folder.
        keep: How many of the newest steps to keep, or None to keep all. An older step is deleted
            only after a newer one is committed, and no kept step is built on it.
        full_every: Save one step in this many whole, and the others as deltas of the step before.
            The manager then keeps that step in memory. By default, every step is saved whole.
        key: The key that encrypts the steps, and opens them. With a list, any one of its keys
            opens a step.
        group: A `torch.distributed` process group whose ranks each hold a part of the state,
            such as `torch.distributed.group.WORLD`. Every rank must then make the same calls of
            `save`, `wait`, `load`, `load_into` and `delete`. By default, no other rank takes part.

    Raises:
        TypeError, ValueError: An argument is wrong.

    Example:
        model = torch.nn.Linear(8, 4)
        async with aiotensor.CheckpointManager("run", keep=2) as run:
            for step in range(3):
                await run.save(model, step=step)
            await run.wait()
            assert await run.steps() == [1, 2]
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        full_every: int | None = None,
        key: Keys = None,
        sign: Sign = None,
        trust: Trust = None,
        compress: bool = False,
        checksum: Checksum = "xxh3",
        max_shard_bytes: int | str | None = None,
        durable: bool = True,
        group: ProcessGroup | None = None,
        client: AnyClient = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._folder = urls.as_folder(os.fsdecode(folder))
        urls.check_url(self._folder)
        if self._folder.startswith("~"):  # the run would otherwise seem to have no steps
            raise ValueError("~ is not expanded; pass the folder through os.path.expanduser")
        if not urls.scheme_of(self._folder) and not os.path.isabs(self._folder):
            self._folder = os.path.join(os.getcwd(), self._folder)  # a chdir must not split the run
        keep = None if keep is None else checked_count("keep", keep)
        self._options = SaveOptions(
            None,
            "aiot",
            key,
            checksum,
            max_shard_bytes,
            False,
            True,
            durable,
            None,
            None,
            compress,
            sign,
        )
        full_every = 1 if full_every is None else checked_count("full_every", full_every)
        if full_every > limits.BASES + 1:
            raise ValueError(f"full_every must be at most {limits.BASES + 1}")
        if group is not None and full_every > 1:
            raise ValueError("a group cannot save deltas; leave full_every out")
        self._trust = OpenOptions(None, True, None, None, None, False, trust).trust
        if group is not None and max_shard_bytes is not None:
            raise ValueError("with a group, each rank writes one shard; leave max_shard_bytes out")
        if not isinstance(client, Client | None):
            raise TypeError("client must be an aiotensor.Client; a sync.Client is for sync calls")
        self._client, self._owns_client = client or Client(), client is None
        self._storage_options = {
            **self._client._options_for(self._folder),
            **(storage_options or {}),
        }
        if urls.scheme_of(self._folder) in ("redis", "rediss"):
            # Redis would hold each deleted step for minutes. Here `keep` gives readers their time.
            self._storage_options.setdefault("grace", 0)
        self._group = group
        self._ranks: RunRanks | None = None
        self._ranks_thread = ThreadPool("ranks", 1)
        self._saves = SaveQueue()
        self._writer = StepWriter(self._options, keep, full_every, self._saves)
        self._turn = asyncio.Lock()
        """Keeps concurrent calls that change the run, or that use the group, in order."""
        self._is_closed = False

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._close(is_failing=error is not None)

    async def aclose(self) -> None:
        """Wait for the saves that are still running, and release the manager's memory.

        Cancelling this call cancels those saves.

        Raises:
            AiotensorError: A save failed, and no earlier call has raised its error.
        """
        await self._close(is_failing=False)

    @public_call
    async def _close(self, *, is_failing: bool) -> None:
        self._is_closed = True
        try:
            async with self._turn:
                await self._saves.wait()
            self._saves.raise_errors()
        except Exception as error:
            if not is_failing:
                raise
            _log.error("%s", error)  # the block's own error is the one to raise
            warn(str(error))
        finally:
            try:
                await self._saves.cancel()
            finally:
                self._writer.release_memory()
                self._ranks = None
                self._ranks_thread.shutdown()
                if self._owns_client:
                    await self._client.aclose()

    def url(self, step: int) -> str:
        """Return the URL of a step's checkpoint, which any other call can read.

        Args:
            step: The step's number. It need not exist.
        """
        return urls.in_folder(self._folder, step_name(checked_step(step)))

    @with_option_docs
    async def save(
        self,
        state: object,
        step: int,
        *,
        metadata: Mapping[str, str] | None = None,
        files: Mapping[str, bytes] | None = None,
        dtype: DType = None,
    ) -> None:
        """Copy the state to host memory, and save the copy in the background.

        The caller may change the state once this returns. Saves commit in the order of the calls.
        If one save is being written and another is waiting, the call first waits for the older.

        Args:
            state: What to save: a module or a tree, as for `aiotensor.save`. With a `group`, it is
                a module or a dict, as for `torch.distributed.checkpoint.save`.
            step: The step's number, which must be greater than that of every step in the run.
            dtype: The dtype to store floating-point tensors in, as for `aiotensor.save`.

        Raises:
            AiotensorError: An earlier save failed. This one has then not been started.
            SourceChangedError: A tensor was changed while it was being copied.
            TypeError, ValueError: An argument is wrong, or a value cannot be stored.
        """
        await self._start_save(state, step, metadata=metadata, files=files, dtype=dtype)

    @public_call
    async def _start_save(
        self, state: object, step: int, *, metadata: Any, files: Any, dtype: DType
    ) -> PendingSave:
        save_input = SaveInput(state, Selection(), TensorOptions(dtype=dtype), False)
        del state
        async with self._turn:
            self._check_open()
            # Ranks must all learn of a failure in the same call, so they wait for every save.
            await self._saves.wait(may_remain=0 if self._group else _MAX_SNAPSHOTS - 1)
            self._saves.raise_errors()
            start = self._save_on_ranks if self._group else self._save_alone
            saving = partial(start, save_input, step, {"metadata": metadata, "files": files})
            pending = await start_in_background(saving, describe_url(self._folder))
            self._saves.add(operator.index(step), pending)
            return pending

    @public_call
    async def _save_alone(
        self,
        save_input: SaveInput,
        step: int,
        extras: dict[str, Any],
        started: asyncio.Future[None],
    ) -> Receipt:
        step, options = checked_step(step), replace(self._options, **extras)
        async with self._open_folder() as run:
            return await self._writer.save(run, save_input, step, options, started)

    @public_call
    async def _save_on_ranks(
        self,
        save_input: SaveInput,
        step: int,
        extras: dict[str, Any],
        started: asyncio.Future[None],
    ) -> Receipt:
        ranks = await self._join_ranks()
        async with self._open_folder() as run:
            return await self._writer.save_on_ranks(
                run, ranks, save_input, step, extras, self._storage_options, started
            )

    async def _join_ranks(self) -> RunRanks:
        def join() -> RunRanks:
            from aiotensor.runs.ranks import RunRanks  # imports torch, so only in a worker

            return RunRanks(self._group, self._ranks_thread)

        self._ranks = self._ranks or await self._ranks_thread.run_shielded(join)
        return self._ranks

    @public_call
    async def wait(self) -> None:
        """Wait until every save that has been started is committed.

        Raises:
            AiotensorError: A save failed, and no earlier call has raised its error.
        """
        self._check_open()
        await self._saves.wait()
        self._saves.raise_errors()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ValueError("the CheckpointManager is closed")

    @asynccontextmanager
    async def _open_folder(self) -> AsyncIterator[RunFolder]:
        async with locate(self._folder, self._client, self._storage_options) as location:
            yield RunFolder(
                location, self._options.keys, self._writer.bases, durable=self._options.durable
            )

    async def _look(self, action: Callable[[RunFolder], Awaitable[T]]) -> T:
        """Run a call that only reads, and that needs no other rank."""
        self._check_open()
        if not self._group:
            self._saves.raise_errors()
        async with self._open_folder() as run:
            return await action(run)

    @public_call
    async def steps(self) -> list[int]:
        """Return the committed steps, in ascending order. A save that is running is not yet one."""
        return await self._look(RunFolder.steps)

    @public_call
    async def latest(self) -> int | None:
        """Return the newest committed step, or None if the run has none."""
        return await self._look(RunFolder.latest)

    async def watch(self, interval: float = 0.5) -> AsyncIterator[int]:
        """Yield the newest step, and then each newer one as it is committed, without end.

        Steps that come faster than they are consumed are skipped. While the store is out of reach,
        that is logged and the watch goes on.

        Args:
            interval: The seconds between two looks at the store.
        """
        checked_seconds("interval", interval)
        seen = -1
        while True:
            if (step := await self._poll(seen)) is None:
                await asyncio.sleep(interval)
            else:
                yield (seen := step)

    @public_call
    async def _poll(self, after: int) -> int | None:
        async def poll(run: RunFolder) -> int | None:
            run.may_scan = False  # too costly to repeat until the first step comes
            try:
                return await run.latest(after)
            except TransportError as error:
                if not error.retryable:
                    raise
                _log.warning("could not look for new steps: %s", str(error))
                return None

        return await self._look(poll)

    @public_call
    async def load(self, /, step: int | None = None, **options: Any) -> Any:
        """Load a step's state, as `aiotensor.load` does.

        Args:
            step: The step to load. By default it is the newest, and if that is deleted during the
                load, the call moves on to a newer one. A step that you name is never swapped.
            **options: Options of `aiotensor.load`, such as `device`, `root` or `select`.

        Returns:
            The state that was saved.

        Raises:
            NotFoundError: The run has no such step, or no steps at all.
            IntegrityError, FormatError: The step is damaged. The message names the one before it.
            AiotensorError: Reading failed, or an earlier save did.
        """
        _check_load_options(options)
        _, state = await self._read(step, partial(load, **options))
        return state

    @public_call
    async def load_into(
        self,
        /,
        module: Any,
        step: int | None = None,
        *,
        atomic: bool = True,
        lock: Lock = None,
        **options: Any,
    ) -> LoadReport:
        """Fill a module from a step, as `aiotensor.load_into` does with `patch=True`.

        Args:
            module: The module to fill. With a `group`, it can also be a dict like the one that was
                saved, which `torch.distributed.checkpoint.load` fills on any number of ranks.
            step: The step to load. By default it is the newest, and if that is deleted during the
                load, the call moves on to a newer one. A step that you name is never swapped.
            atomic: If true, a failure leaves the module untouched, at the price of a copy of its
                weights in host memory. A dict is always filled in place.
            lock: A lock to hold while the module changes.
            **options: Options of `aiotensor.load_into`, such as `root` or `strict`.

        Returns:
            A `LoadReport`, whose `step`, `digest` and `metadata` say what the module now holds.

        Raises:
            NotFoundError: The run has no such step, or no steps at all.
            IntegrityError, FormatError: The step is damaged. The message names the one before it.
            AiotensorError: Reading failed, or an earlier save did.
        """
        _check_load_options(options)
        read = partial(load_into, module, atomic=atomic, lock=lock, **{"patch": True, **options})
        if self._group and isinstance(module, dict):
            if lock is not None:
                raise ValueError("a dict is filled in place, so it cannot take a lock")
            read = partial(self._fill_dict, module, **options)
        step, report = await self._read(step, read)
        return replace(report, step=step)

    async def _fill_dict(
        self, state: dict[str, Any], url: str, *, client: Client, **options: Any
    ) -> LoadReport:
        ranks = await self._join_ranks()
        await ranks.run(current_cuda_context().run, ranks.load, state, url, options)
        async with open_checkpoint(url, client=client, **options) as checkpoint:
            return LoadReport(list(state), [], [], checkpoint.digest, checkpoint.metadata)

    async def _read(self, step: int | None, read: Callable[..., Awaitable[T]]) -> tuple[int, T]:
        """Call `read` on the URL of `step` or of the newest step. Returns that step too."""
        step = None if step is None else checked_step(step)
        keys = list(self._options.keys) or None
        read = partial(
            read,
            key=keys,
            trust=self._trust,
            client=self._client,
            storage_options=self._storage_options,
        )
        if not self._group:
            return await self._look(partial(read_step, step=step, read=read))
        async with self._turn, self._open_folder() as run:
            await self.wait()
            ranks = await self._join_ranks()
            if step is None:
                step = await ranks.together(partial(newest_step, run), first_only=True)
            result: tuple[int, T] = await ranks.together(partial(read_step, run, step, read))
            return result

    @public_call
    async def delete(self, step: int) -> None:
        """Delete a step, such as one that is damaged. Only the run's writer may call this.

        A step that a later delta is built on is refused.

        Args:
            step: The step to delete. The call first waits for the saves that are running.

        Raises:
            NotFoundError: The run has no such step.
            ValueError: A later step is built on it.
            WrongKeyError: The manager's key does not open a later step, which may be built on it.
            AiotensorError: Deleting failed, or an earlier save did.
        """
        step = checked_step(step)
        async with self._turn, self._open_folder() as run:
            await self.wait()
            if self._group:
                await (await self._join_ranks()).together(
                    partial(run.delete, step), first_only=True
                )
            else:
                await run.delete(step)


def _check_load_options(options: Mapping[str, object]) -> None:
    for name in ("key", "trust", "client", "storage_options"):
        if name in options:
            raise TypeError(f"pass {name} to CheckpointManager, which uses it for every step")
