"""How late a 1 ms ticker runs on the current loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

TICK_SECONDS = 0.001


@asynccontextmanager
async def ticking() -> AsyncIterator[list[float]]:
    """Collects the lateness of each tick, in milliseconds."""
    lateness: list[float] = []
    running = True

    async def tick() -> None:
        while running:
            due = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            lateness.append(max(0.0, time.perf_counter() - due) * 1000)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield lateness
    finally:
        running = False  # not cancelled, or a stall at the very end would go uncounted
        await ticker


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
