"""When to try again, and how long to wait first."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiotensor.core.errors import TransportError, error_context, translate_os_errors
from aiotensor.drivers import scope

T = TypeVar("T")

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0
_LONGEST_RETRY_AFTER = 300.0
_jitter = random.SystemRandom()  # a load must not advance the program's seeded generator
_log = logging.getLogger("aiotensor")


async def retrying(attempt: Callable[[], Awaitable[T]], *, at_most: int | None = None) -> T:
    """Await `attempt()` until it works, or has used up the retries with no progress."""
    within = scope.current()
    retries = within.retries if at_most is None else min(within.retries, at_most)
    failures = 0
    while True:
        try:
            with error_context(within.url), translate_os_errors():
                return await attempt()
        except TransportError as error:
            failures = 1 if error.nbytes_done else failures + 1
            asked = error.retry_after or 0.0
            if not error.retryable or failures > retries or asked > _LONGEST_RETRY_AFTER:
                raise
            backoff = min(_FIRST_DELAY * 2 ** min(failures - 1, 16), _LONGEST_DELAY)
            delay = max(asked, 0.0 if error.nbytes_done else backoff * _jitter.uniform(0.5, 1.0))
            # As text: a handler that keeps the record must not keep the frames.
            _log.warning("%s; trying again in %.1f s", str(error), delay)
        within.counters.add("retries")
        await asyncio.sleep(delay)
