"""The `progress` option."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from aiotensor.core.threads import ThreadPool

Progress: TypeAlias = bool | Callable[[int, int], object] | None
ProgressCallback: TypeAlias = Callable[[int], object]


def check_progress(progress: Progress) -> None:
    is_function = callable(progress) and not inspect.iscoroutinefunction(progress)
    if not (progress is None or isinstance(progress, bool) or is_function):
        raise TypeError("progress must be True, or a plain function of (done_bytes, total_bytes)")


@asynccontextmanager
async def progress_reporter(
    progress: Progress, total: int, workers: ThreadPool
) -> AsyncIterator[ProgressCallback]:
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
        with await workers.run(_new_bar, total) as bar:
            yield bar.update
    else:
        yield lambda nbytes: None


def _new_bar(total: int) -> Any:
    from tqdm import tqdm  # slow to import, so only when a bar is asked for, and in a worker

    class ByteBar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # or tqdm starts a thread that outlives the call

    return ByteBar(total=total, unit="B", unit_scale=True, miniters=1)
