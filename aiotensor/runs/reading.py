"""Chooses the step to load, and says what to do if its load fails.

The writer may delete a step while it is being read, and the load then fails like that of a damaged
step. A delta is deleted before its bases, so a step that still exists afterwards is damaged.
"""

import logging
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aiotensor.core.errors import (
    AiotensorError,
    FormatError,
    IntegrityError,
    LimitError,
    MismatchError,
    NotFoundError,
    TransportError,
    WrongKeyError,
)
from aiotensor.pipeline.open_options import UNTRUSTED
from aiotensor.runs.folder import RunFolder

T = TypeVar("T")

_log = logging.getLogger("aiotensor")


async def newest_step(run: RunFolder) -> int:
    if (step := await run.latest()) is None:
        raise run.no_such_step(None, [])
    return step


async def read_step(run: RunFolder, step: int | None, read: partial[Awaitable[T]]) -> tuple[int, T]:
    """Call `read` on the URL of `step` or of the newest step. Returns that step too."""
    chosen = await newest_step(run) if step is None else step
    while True:
        try:
            return chosen, await read(run.location_of(chosen).url)
        except (MismatchError, WrongKeyError, LimitError):
            raise
        except AiotensorError as error:
            if isinstance(error, TransportError) and error.retryable:
                raise
            # Stores have many ways of saying that an object has gone, so ask whether it has.
            steps = await run.steps()
            if chosen in steps:
                # With these options, a sound step can fail too, and must not be called damaged.
                is_picky = any(read.keywords.get(name) for name in ("expect", "format"))
                is_picky |= UNTRUSTED in str(error)
                if isinstance(error, FormatError | IntegrityError | NotFoundError) and not is_picky:
                    with_note(error, await _describe_damage(run, chosen, steps))
                raise
            newer = await run.latest(chosen) if step is None else None
            if newer is None:
                missing = run.no_such_step(chosen, steps)
                if changed := getattr(error, "changed", None):  # by a load_into that is not atomic
                    vars(with_note(missing, "the module was partly changed"))["changed"] = changed
                raise missing from error
            _log.info("step %d was deleted during its load, so step %d is next", chosen, newer)
            chosen = newer


async def _describe_damage(run: RunFolder, step: int, steps: list[int]) -> str:
    """Say which step to go back to. The steps of a chain can share their damage."""
    bases: set[int] = set()
    with suppress(AiotensorError):
        bases = await run.read_bases(step)

    def last_before(limit: int) -> int | None:
        return max((other for other in steps if other < limit), default=None)

    if missing := bases - {*steps}:
        lost = f"steps {min(missing)} to {step} are lost with step {min(missing)}"
        if (previous := last_before(min(missing))) is None:
            return f"{lost}, and the run has no step before them"
        return f"{lost}, and the step before them is {previous}: load that with step={previous}"
    if (previous := last_before(step)) is None:
        return f"step {step} is damaged, and the run has no step before it"
    note = (
        f"step {step} is damaged, and the step before it is {previous}: load that with "
        f"step={previous}"
    )
    if step == steps[-1]:
        note += f", or call delete({step}) to resume from it"
    if bases:
        note += f"; the damage may be in any of steps {min(bases)} to {step}, which form a chain"
        if (before_chain := last_before(min(bases))) is not None:
            note += f", and the step before that chain is {before_chain}"
    return note


def with_note(error: Exception, note: str) -> Exception:
    if isinstance(error, AiotensorError):
        error.args = (f"{error.args[0] if error.args else ''}; {note}",)
    else:
        error.add_note(note)
    return error
