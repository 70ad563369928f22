"""Measures event loop lag: how late a task wakes up that sleeps for 1 ms at a time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

TICK_SECONDS = 0.001


@asynccontextmanager
async def record_lag() -> AsyncIterator[list[float]]:
    """Run a ticker on the current loop. Yields a list that collects each tick's lag in ms."""
    lags_ms: list[float] = []
    running = True

    async def tick() -> None:
        while running:
            expected = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            lags_ms.append(max(0.0, time.perf_counter() - expected) * 1000)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield lags_ms
    finally:
        # Cancelling the ticker would leave a stall at the very end uncounted.
        running = False
        await ticker


def percentile(values: list[float], fraction: float) -> float:
    """Return the value that `fraction` of the values lie below: 0.99 for the 99th percentile."""
    return sorted(values)[min(len(values) - 1, int(fraction * len(values)))]
