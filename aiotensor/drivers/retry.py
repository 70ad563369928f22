"""When to try again, and how long to wait first."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiotensor._errors import TransportError, translating_os_errors

T = TypeVar("T")

DEFAULT_RETRIES = 5
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0
_LONGEST_RETRY_AFTER = 300.0
_jitter = random.SystemRandom()  # a load must not advance the program's seeded generator


async def retrying(attempt: Callable[[], Awaitable[T]], retries: int) -> T:
    """Await `attempt()` until it works, or has failed `retries` more times with no progress."""
    failures = 0
    while True:
        try:
            with translating_os_errors():
                return await attempt()
        except TransportError as error:
            failures = 1 if error.nbytes_done else failures + 1
            asked = error.retry_after or 0.0
            if not error.retryable or failures > retries or asked > _LONGEST_RETRY_AFTER:
                raise
            backoff = min(_FIRST_DELAY * 2 ** min(failures - 1, 16), _LONGEST_DELAY)
            delay = 0.0 if error.nbytes_done else backoff * _jitter.uniform(0.5, 1.0)
        await asyncio.sleep(max(delay, asked))
