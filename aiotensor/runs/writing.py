"""How a manager writes a step: whole or as a delta, alone or on a process group.

Each save is a task. It takes its snapshot at once, waits for the save before it, and then writes.
"""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.save import SaveInput
from aiotensor.core.errors import (
    AiotensorError,
    FormatError,
    IntegrityError,
    NotFoundError,
    WrongKeyError,
    error_context,
)
from aiotensor.core.warnings import warn
from aiotensor.pipeline.save.commit import Receipt, publish
from aiotensor.pipeline.save.delta import KeptCopy
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.runs.folder import RunFolder, checked_step
from aiotensor.runs.save_queue import SaveQueue

if TYPE_CHECKING:
    from aiotensor.runs.ranks import RunRanks
    from aiotensor.tensors.source import SnapshotMemory, StateSource

_log = logging.getLogger("aiotensor")


@dataclass(frozen=True)
class _LastStep:
    step: int
    copy: KeptCopy
    memory: SnapshotMemory
    """The snapshot that `copy` reads from."""


class StepWriter:
    """Writes steps, and keeps the snapshot buffers and the last step from one save to the next."""

    def __init__(
        self, options: SaveOptions, keep: int | None, full_every: int, saves: SaveQueue
    ) -> None:
        self._options = options
        self._keep = keep
        self._full_every = full_every
        self._saves = saves
        self._free_memory: list[SnapshotMemory] = []
        self.bases: dict[int, set[int]] = {}
        """The steps that each step is built on, which `RunFolder` fills in."""
        self._last: _LastStep | None = None
        """The newest step, if the next one is to be a delta of it."""
        self._newest: int | None = None
        """The newest committed step or -1, once this writer has looked."""

    def release_memory(self) -> None:
        self._free_memory.clear()
        self._last = None

    async def save(
        self,
        run: RunFolder,
        save_input: SaveInput,
        step: int,
        options: SaveOptions,
        started: asyncio.Future[None],
    ) -> Receipt:
        """Take a snapshot, set `started`, and write the snapshot after the earlier saves."""
        earlier = self._saves.tasks
        await self._check_step(run, step)
        location = run.location_of(step)
        memory = self._free_memory.pop() if self._free_memory else {}
        try:
            with error_context(location.url):
                source = await save_input.take_snapshot(location.resources.workers, memory)
            started.set_result(None)
            if earlier:
                await asyncio.wait(earlier)
            steps = await run.begin(step)
            receipt = await self._publish(run, step, steps, options, source, memory)
        finally:
            if not (self._last and self._last.memory is memory):
                self._free_memory.append(memory)
        self._newest = step
        await self._finish(run, [*steps, step])
        return receipt

    async def _publish(
        self,
        run: RunFolder,
        step: int,
        steps: list[int],
        options: SaveOptions,
        source: StateSource,
        memory: SnapshotMemory,
    ) -> Receipt:
        """Write a snapshot, as a delta if the last of `steps` is in memory and has its bases."""
        # After a failure the next step is saved whole, in case the base was the cause.
        last, self._last = self._last, None
        location, bases, receipt = run.location_of(step), set(), None
        self.bases.pop(step, None)
        try:
            if last and steps[-1:] == [last.step] and last.step in self.bases:
                chain = {last.step, *self.bases[last.step]}
                if chain <= {*steps}:  # someone else may have deleted a base
                    receipt = await _publish_delta(run, step, options, source, last)
                    bases = chain if receipt else set()
            receipt = receipt or await publish(location, options, source)
        finally:
            if last:
                self._free_memory.append(last.memory)
        self.bases[step] = bases
        if len(bases) + 1 < self._full_every:
            readers = await location.resources.workers.run(source.snapshot_readers)
            self._last = _LastStep(step, KeptCopy(receipt.digest, readers), memory)
        return receipt

    async def save_on_ranks(
        self,
        run: RunFolder,
        ranks: RunRanks,
        save_input: SaveInput,
        step: int,
        extras: dict[str, Any],
        storage_options: dict[str, Any],
        started: asyncio.Future[None],
    ) -> Receipt:
        """Like `save`, on every rank. Arguments are checked here, so that all ranks fail as one."""

        async def snapshot() -> tuple[SaveOptions, Any]:
            if save_input.tensor_options.dtype is not None:
                raise ValueError("dtype cannot be used with a group")
            options = replace(self._options, **extras)
            number = checked_step(step)
            if ranks.is_first:
                await self._check_step(run, number)
            state, save_input.state = save_input.state, None
            in_context = save_input.tensor_options.cuda_context.run
            return options, await ranks.run(in_context, ranks.snapshot, state)

        options, planner = await ranks.together(snapshot)
        step = checked_step(step)
        if len(numbers := set(await ranks.run(ranks.gather, step))) > 1:
            raise ValueError(f"the ranks are saving different steps: {sorted(numbers)}")
        started.set_result(None)
        url = run.location_of(step).url
        steps = await ranks.together(partial(run.begin, step), first_only=True)
        await ranks.run(ranks.save, planner, url, options, storage_options)
        self._newest = step
        await ranks.together(partial(self._finish, run, [*steps, step]), first_only=True)
        return Receipt(url, 0, None)  # nobody sees it

    async def _check_step(self, run: RunFolder, step: int) -> None:
        """Raise unless this writer can save `step` now."""
        location = run.location_of(step)
        self._options.format_for(location)
        if self._keep and not location.store.can_delete:
            raise ValueError("keep needs a store that can delete; pass keep=None")
        if self._newest is None or step <= self._newest:  # someone may have deleted that step
            latest = await run.latest()
            self._newest = -1 if latest is None else latest
        newest = max([self._newest, *self._saves.steps])
        if step <= newest:
            raise ValueError(
                f"step {step} does not come after the run's step {newest}; to go back to an "
                "earlier step, delete the later ones first"
            )

    async def _finish(self, run: RunFolder, steps: list[int]) -> None:
        try:
            await run.finish(steps, self._keep)
        except AiotensorError as error:  # training need not stop for this
            warn(f"step {steps[-1]} is saved, but the next save has to clear up after it: {error}")


async def _publish_delta(
    run: RunFolder, step: int, options: SaveOptions, source: StateSource, base: _LastStep
) -> Receipt | None:
    """Write a step as a delta, or return None if `base` turns out to be damaged."""
    options = replace(options, base=run.location_of(base.step).url, max_shard_bytes=None)
    try:
        return await publish(run.location_of(step), options, source, kept=base.copy)
    except (FormatError, IntegrityError, NotFoundError, WrongKeyError) as error:
        _log.warning("step %d cannot be a delta, and will be saved whole: %s", step, str(error))
        return None
