"""The retry loop: which failures are tried again, and how long to wait first."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiotensor.core.errors import TransportError, error_context, translate_os_errors
from aiotensor.drivers import scope

T = TypeVar("T")

# All in seconds.
_FIRST_DELAY = 0.1
_MAX_DELAY = 10.0
_MAX_RETRY_AFTER = 300.0  # if a store asks for a longer wait, the call fails instead

_jitter = random.SystemRandom()  # `random.uniform` would advance the application's generator
_log = logging.getLogger("aiotensor")


async def retrying(attempt: Callable[[], Awaitable[T]], *, max_retries: int | None = None) -> T:
    """Await `attempt()` until it succeeds or the retries run out, and return its result.

    Only a retryable `TransportError` is retried. An attempt that received some bytes restarts the
    count of failures and needs no backoff. The current `Scope` sets the number of retries, and
    `max_retries` can lower it.
    """
    operation = scope.current()
    retries = operation.retries if max_retries is None else min(operation.retries, max_retries)
    failures = 0
    while True:
        try:
            with error_context(operation.url), translate_os_errors():
                return await attempt()
        except TransportError as error:
            failures = 1 if error.nbytes_done else failures + 1
            retry_after = error.retry_after or 0.0
            if not error.retryable or failures > retries or retry_after > _MAX_RETRY_AFTER:
                raise
            delay = max(retry_after, 0.0 if error.nbytes_done else _backoff_seconds(failures))
            # Log text, not the error: a handler that keeps the record would keep the traceback.
            _log.warning("%s; trying again in %.1f s", str(error), delay)
        operation.counters.add("retries")
        await asyncio.sleep(delay)


def _backoff_seconds(failures: int) -> float:
    """Return a delay that doubles with each failure, with jitter to spread clients apart."""
    doublings = min(failures - 1, 16)  # a huge power of two would overflow a float
    return min(_FIRST_DELAY * 2.0**doublings, _MAX_DELAY) * _jitter.uniform(0.5, 1.0)
