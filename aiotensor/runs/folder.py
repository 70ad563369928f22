"""The folder of a run: a checkpoint for each step, and a small list of the steps.

A step is committed when its checkpoint is, so the truth is always which checkpoints exist. The list
has two other jobs. It tells the readers of a store that cannot list which names to ask for. And it
tells the next writer which steps may have left something behind. For both, the writer lists a step
as *unsettled* before it starts to save or to delete it:

    begin    Settle what is unsettled. List the new step as unsettled.
    (the save)
    finish   List the new step as kept, and the steps to drop as unsettled. Delete those, newest
             first, so that no delta outlives its base. Take them off the list.

A writer that is killed at any point therefore leaves a list that names every step that exists.
"""

import logging
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import msgspec

from aiotensor.core import urls
from aiotensor.core.errors import (
    AccessError,
    AlreadyExistsError,
    FormatError,
    IntegrityError,
    NotFoundError,
    SourceChangedError,
    WrongKeyError,
    error_context,
)
from aiotensor.core.tasks import map_concurrently
from aiotensor.format import limits
from aiotensor.pipeline.keys import Key
from aiotensor.pipeline.open import open_checkpoint
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.removal import Removal
from aiotensor.pipeline.resources import Location
from aiotensor.pipeline.save.companions import FilesBeside

LIST_NAME = "aiotensor-run.json"  # not hidden, because web servers often deny hidden names
MAX_STEP = (1 << 63) - 1

_STEP_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})\.aiot")
_LIST_VERSION = 1
_MAX_READS = 5  # of a list that the writer keeps replacing

_Step = Annotated[int, msgspec.Meta(ge=0, le=MAX_STEP)]
_log = logging.getLogger("aiotensor")


class _Versioned(msgspec.Struct):
    version: int


class _StepList(_Versioned):
    """The content of `LIST_NAME`. It is stored as JSON, with these names."""

    steps: list[_Step]
    unsettled: list[_Step]


def checked_step(step: int) -> int:
    """Return the step as an int. NumPy's integers and torch's scalars are accepted too."""
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"step must be an integer, not {type(step).__name__}")
    if not 0 <= (number := operator.index(step)) <= MAX_STEP:
        raise ValueError(f"step must be from 0 to 2**63 - 1, not {number}")
    return number


def step_name(step: int) -> str:
    return f"step-{step:08}.aiot"


class RunFolder:
    """The steps in the folder `location.url`. Only the run's one writer may change them."""

    def __init__(
        self, location: Location, keys: Sequence[Key], bases: dict[int, set[int]], *, durable: bool
    ) -> None:
        self._bases = bases
        """The steps that each step is built on, as far as the writer has learned them."""
        self._location = location
        self._store = location.store
        self._keys = keys
        self._durable = durable
        self.may_scan = True
        """Whether to replace a lost list by a search, which on Redis goes through all keys."""

    def location_of(self, step: int) -> Location:
        return replace(self._location, url=self._store.sibling(self._location.url, step_name(step)))

    async def steps(self) -> list[int]:
        """Return the committed steps, in ascending order."""
        if (listed := await self._list_folder()) is not None:
            return listed
        step_list = await self._read_list()
        candidates = sorted({*step_list.steps, *step_list.unsettled})
        found = await map_concurrently(
            candidates, lambda step: self._exists(step, step_list), self._store.concurrency
        )
        return [step for step, exists in zip(candidates, found, strict=True) if exists]

    async def latest(self, after: int = -1) -> int | None:
        """Return the newest committed step, if there is one beyond `after`."""
        if (listed := await self._list_folder()) is not None:
            return listed[-1] if listed and listed[-1] > after else None
        previous = None
        # The steps of a list can all be deleted while it is being checked. It has then changed.
        while (step_list := await self._read_list()) != previous:
            candidates = {step for step in (*step_list.steps, *step_list.unsettled) if step > after}
            for step in sorted(candidates, reverse=True):
                if await self._exists(step, step_list):
                    return step
            if not candidates:
                break
            previous = step_list
        return None

    async def _list_folder(self, *, scans: bool = False) -> list[int] | None:
        list_names = self._store.all_names if scans else self._store.list_folder
        try:
            names = await list_names(self._location.url)
        except NotFoundError:  # the first save creates the folder
            return []
        if names is None:
            return None
        return sorted(int(match[1]) for match in map(_STEP_NAME.fullmatch, names) if match)

    async def _exists(self, step: int, step_list: _StepList) -> bool:
        try:
            return await self._store.exists(self.location_of(step).url)
        except AccessError:
            # A bucket that may not be listed denies access to a missing object. But a kept step
            # must not vanish over a permission, or training would start again from an older one.
            return step in step_list.steps

    async def _read_list(self) -> _StepList:
        url = self._store.sibling(self._location.url, LIST_NAME)
        with error_context(url):
            for _ in range(_MAX_READS - 1):
                with suppress(SourceChangedError):
                    return await self._read_list_once(url)
            return await self._read_list_once(url)

    async def _read_list_once(self, url: str) -> _StepList:
        try:
            async with self._store.open(url) as reader:
                limits.check("the list of steps", reader.source.size, limits.JSON_NBYTES)
                data = bytearray(reader.source.size)
                await reader.read_into(memoryview(data), 0)
        except NotFoundError:  # if the list was lost, training must not start again from nothing
            listed = await self._list_folder(scans=True) if self.may_scan else None
            return _StepList(_LIST_VERSION, listed or [], [])
        try:
            if (version := msgspec.json.decode(data, type=_Versioned).version) != _LIST_VERSION:
                raise FormatError(f"the run has version {version}, which this release cannot read")
            return msgspec.json.decode(data, type=_StepList)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            if (listed := await self._list_folder(scans=self.may_scan)) is None:
                raise FormatError("the list of the run's steps is damaged") from None
            _log.warning("%s is damaged, and will be written again", urls.redact(url))
            return _StepList(_LIST_VERSION, listed, [])

    async def _write_list(self, steps: list[int], unsettled: list[int]) -> None:
        files = {LIST_NAME: msgspec.json.encode(_StepList(_LIST_VERSION, steps, unsettled))}
        await FilesBeside(self._location, files, overwrite=True, durable=self._durable).write()

    def _removal(self, step: int) -> Removal:
        return Removal(self.location_of(step), self._keys, is_owner=True)

    async def _settle(self) -> list[int]:
        """Clear up after any unfinished save or deletion, and return the committed steps."""
        if self._store.can_delete:
            for step in (await self._read_list()).unsettled:
                with suppress(AccessError):
                    await self._removal(step).settle()
            with suppress(NotFoundError):  # temporary files, which may be those of the list
                await self._store.remove_unfinished(self.location_of(0).url, [])
        return await self.steps()

    async def begin(self, step: int) -> list[int]:
        """Prepare for the save of `step`, and return the steps that are committed so far."""
        steps = await self._settle()
        if steps and steps[-1] >= step:
            with error_context(self._location.url):
                raise AlreadyExistsError(
                    f"the run already has step {steps[-1]}, which another writer must have saved"
                )
        await self._write_list(steps, [step])
        return steps

    async def finish(self, steps: list[int], keep: int | None) -> None:
        """After the commit of the last of `steps`, keep only the last `keep` and their bases."""
        needed = set(steps[-keep:] if keep else steps)
        for step in list(needed) if len(needed) < len(steps) else ():
            bases = None
            with suppress(WrongKeyError):  # an earlier writer may have had another key
                bases = await self._bases_of(step)
            needed |= {older for older in steps if older < step} if bases is None else bases
        await self._drop(steps, [step for step in steps if step not in needed])

    async def _bases_of(self, step: int) -> set[int] | None:
        """Return the steps that a step is built on, or None if its index is damaged."""
        if step not in self._bases:
            with suppress(FormatError, IntegrityError):
                self._bases[step] = await self.read_bases(step)
        return self._bases.get(step)

    async def read_bases(self, step: int) -> set[int]:
        """Return the steps that a step's index lists as its bases."""
        options = OpenOptions(
            None, True, None, [*self._keys] or None, None, False, allows_plaintext=True
        )
        async with open_checkpoint(self.location_of(step), options) as opened:
            matches = (_STEP_NAME.fullmatch(base.name) for base in opened.manifest.bases)
            return {int(match[1]) for match in matches if match}

    async def delete(self, step: int) -> None:
        steps = await self._settle()
        if step not in steps:
            raise self.no_such_step(step, steps)
        for later in reversed(steps[steps.index(step) + 1 :]):
            if step in (await self._bases_of(later) or ()):
                raise ValueError(f"step {later} is a delta that needs step {step}; delete it first")
        await self._drop(steps, [step])

    async def _drop(self, steps: list[int], dropped: list[int]) -> None:
        kept = sorted({*steps} - {*dropped})
        await self._write_list(kept, dropped)
        for step in reversed(dropped):
            self._bases.pop(step, None)
            await self._removal(step).delete()
        if dropped:
            await self._write_list(kept, [])

    def no_such_step(self, step: int | None, steps: list[int]) -> NotFoundError:
        if steps:
            newest = ", ".join(map(str, steps[-5:]))
            error = NotFoundError(f"the run has no step {step}; its newest steps are {newest}")
        else:
            error = NotFoundError("the run has no steps yet")
        error.url = urls.redact(self._location.url)
        return error
