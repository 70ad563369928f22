"""The retry loop: which failures are tried again, and how long to wait first."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiotensor.core.errors import TransportError, error_context, translate_os_errors
from aiotensor.drivers import scope

T = TypeVar("T")

_DEFAULT_RETRIES = 5

# All in seconds.
_FIRST_DELAY = 0.1
_MAX_DELAY = 10.0
_MAX_RETRY_AFTER = 300.0  # if a store asks for a longer wait, the call fails instead
_THROTTLED_SECONDS = 60.0  # S3 answers SlowDown for as long as it takes to scale up

_jitter = random.SystemRandom()  # `random.uniform` would advance the application's generator
_log = logging.getLogger("aiotensor")


async def retrying(attempt: Callable[[], Awaitable[T]], *, max_retries: int | None = None) -> T:
    """Await `attempt()` until it succeeds or the retries run out, and return its result.

    Only a retryable `TransportError` is retried. An attempt that received some bytes restarts the
    count of failures and needs no backoff.

    The storage option `retries`, from the current `Scope`, limits the retries, and `max_retries`
    can lower that limit. If neither is set, a store that is throttling gets a minute. An error
    shows throttling by having a `retry_after`, even of zero.
    """
    operation = scope.current()
    retries = _DEFAULT_RETRIES if operation.retries is None else operation.retries
    if max_retries is not None:
        retries = min(retries, max_retries)
    waits_out_throttling = operation.retries is None and max_retries is None
    failures, throttled_failures, throttled_seconds = 0, 0, 0.0
    while True:
        try:
            with error_context(operation.url), translate_os_errors():
                return await attempt()
        except TransportError as error:
            retry_after = error.retry_after or 0.0
            if not error.retryable or retry_after > _MAX_RETRY_AFTER:
                raise
            if error.nbytes_done:
                failures, throttled_failures, throttled_seconds = 0, 0, 0.0
            failures += 1
            delay = max(retry_after, 0.0 if error.nbytes_done else _backoff_seconds(failures))
            if waits_out_throttling and error.retry_after is not None:
                # Counted apart, so that one reset connection does not end a long wait.
                throttled_failures += 1
                if throttled_failures > retries and throttled_seconds >= _THROTTLED_SECONDS:
                    raise
                throttled_seconds += delay
            elif failures - throttled_failures > retries:
                raise
            # Log text, not the error: a handler that keeps the record would keep the traceback.
            _log.warning("%s; trying again in %.1f s", str(error), delay)
        operation.counters.add("retries")
        await asyncio.sleep(delay)


def _backoff_seconds(failures: int) -> float:
    """Return a delay that doubles with each failure, with jitter to spread clients apart."""
    doublings = min(failures - 1, 16)  # a huge power of two would overflow a float
    return min(_FIRST_DELAY * 2.0**doublings, _MAX_DELAY) * _jitter.uniform(0.5, 1.0)
