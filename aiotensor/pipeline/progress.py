"""The `progress` option."""

import importlib
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

from aiotensor._workers import Workers

Progress: TypeAlias = bool | Callable[[int, int], object] | None
Advance: TypeAlias = Callable[[int], object]


def check_progress(progress: Progress) -> None:
    is_function = callable(progress) and not inspect.iscoroutinefunction(progress)
    if not (progress is None or isinstance(progress, bool) or is_function):
        raise TypeError("progress must be True, or a plain function of (done_bytes, total_bytes)")


@asynccontextmanager
async def reporting(progress: Progress, total: int, workers: Workers) -> AsyncIterator[Advance]:
    """Give a function that takes the bytes just done."""
    if callable(progress):
        done = 0

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            if nbytes:
                progress(done, total)

        progress(0, total)
        yield advance
    elif progress:
        bars = await workers.run(importlib.import_module, "aiotensor.pipeline.bar")
        with await workers.run(bars.ByteBar, total) as bar:
            yield bar.update
    else:
        yield lambda nbytes: None
