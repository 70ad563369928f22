"""The commit protocol, which every write to every store follows.

A write first puts its data where no reader looks: in a temporary file, the parts of an upload, or
keys that nothing names. Then it sends one request that makes the data visible, the *commit*. A
sharded save does the same one level up. Its shards are the unseen data, and the commit of its
index is the commit of the save (see `pipeline.save.commit`).

A commit is in one of three states, which alone decides what may be deleted:

| State     | Meaning                                        | What may be deleted         |
|-----------|------------------------------------------------|-----------------------------|
| NOT_SENT  | Never sent, or the store said that it refused  | The new data                |
| UNKNOWN   | Sent, with no reply that tells the outcome     | Nothing                     |
| COMMITTED | The store has confirmed it                     | The data that was replaced  |

The rules are:

1. The state becomes UNKNOWN before the request leaves, and a write returns only if it is COMMITTED.
2. Only the store's word ends UNKNOWN. A timeout, a cut connection or a cancellation does not. Nor
   does a read that still finds the old object, or the refusal of a retry, because the first request
   may be applied later. A step that either blocks the commit or does nothing is allowed in any
   state, such as aborting an upload or removing a temporary file.
3. After a cancellation, a request in flight gets a moment to reply (`finish_request`).
4. Clean-up has a deadline (`clean_up`), and its errors never replace the write's own.
5. What clean-up leaves either expires or can be found by the next pruning save, which removes it
   once its writer has ended (`liveness`).

A built-in driver reports the state through `track`. For any other driver, `Store.write` assumes the
worst: the state is UNKNOWN from the moment that the driver has the last byte.
"""

import asyncio
import enum
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from aiotensor.core.errors import AiotensorError
from aiotensor.core.tasks import wait_all

T = TypeVar("T")

# A cancelled save may wait for a reply, the driver's clean-up and its own clean-up, one after
# another. With closing the connections, these must add up to less than the promised 5 seconds.
REPLY_SECONDS = 1.0
DRIVER_CLEAN_UP_SECONDS = 1.0
SAVE_CLEAN_UP_SECONDS = 1.5
PATIENCE_SECONDS = 10.0
"""How long clean-up may take if nobody has cancelled the call."""

_log = logging.getLogger("aiotensor")


class State(enum.Enum):
    NOT_SENT = enum.auto()
    UNKNOWN = enum.auto()
    COMMITTED = enum.auto()


@dataclass
class Commit:
    """The commit of one write. The caller of `Store.write` reads `state` when the write ends."""

    url: str
    needs_fence: bool = False
    """True if the request should fail rather than take effect after a later write to the URL.

    An index needs this, because that later save may have deleted the shards that it lists.
    """
    state: State = State.NOT_SENT
    is_tracked: bool = False
    """True if the driver keeps `state` up to date."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the commit that `track` returns."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def attempt(self, is_refusal: Callable[[Exception], bool]) -> Iterator[Callable[[], None]]:
        """Wrap one attempt at the request. The state is COMMITTED if the block ends normally.

        If `is_refusal` accepts the block's error, or the block calls the function that is yielded,
        this attempt had no effect. The state is then what the earlier attempts left.
        """
        before, self.state = self.state, State.UNKNOWN
        outcome = State.COMMITTED

        def refused() -> None:
            nonlocal outcome
            outcome = before

        try:
            yield refused
        except Exception as error:
            if is_refusal(error):
                self.state = before
            raise
        self.state = outcome


_current: ContextVar[Commit | None] = ContextVar("aiotensor_commit", default=None)
_is_cleaning_up = ContextVar("aiotensor_is_cleaning_up", default=False)


def track(url: str) -> Commit:
    """Return the commit of the current write to `url`. The driver must then update its state."""
    commit = _current.get()
    if commit is None or commit.url != url:  # the driver was called directly, or by another driver
        commit = Commit(url)
    commit.is_tracked = True
    return commit


async def finish_request(request: Awaitable[T]) -> T:
    """Await a request. If the caller is cancelled, wait up to `REPLY_SECONDS` before raising."""
    return await _finish_within(request, REPLY_SECONDS)


async def clean_up(work: Callable[[], Awaitable[object]], seconds: float) -> None:
    """Run `work()` despite any cancellation, until a deadline. A failure is only logged.

    The deadline is `seconds` after a cancellation, and otherwise `PATIENCE_SECONDS` from now.
    """
    caller = asyncio.current_task()
    limit = _allowed(seconds) if caller and caller.cancelling() else PATIENCE_SECONDS

    async def run() -> None:
        _is_cleaning_up.set(True)
        try:
            async with asyncio.timeout(limit):
                await work()
        except (AiotensorError, TimeoutError) as error:
            _log.warning("could not clean up: %s", str(error) or "the store did not answer in time")

    await _finish_within(run(), seconds)


def _allowed(seconds: float) -> float:
    """Clean-up is cancelled only at its deadline, so the writes within it get no further time."""
    return 0 if _is_cleaning_up.get() else seconds


async def _finish_within(work: Awaitable[T], seconds: float) -> T:
    """Await `work`, and pass a cancellation on to it only if it still runs `seconds` later."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        timer = asyncio.get_running_loop().call_later(_allowed(seconds), task.cancel)
        try:
            await wait_all([task])
        finally:
            timer.cancel()
        raise
    try:
        return task.result()
    finally:
        del task, work  # an error's traceback would otherwise form a cycle through the task
