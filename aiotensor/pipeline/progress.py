"""The `progress` option: a progress bar, or the caller's own function."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from aiotensor.core.errors import AiotensorError
from aiotensor.core.threads import ThreadPool

Progress: TypeAlias = bool | Callable[[int, int], object] | None
"""The option: True for a bar, or a function of `(done_bytes, total_bytes)`."""
ProgressCallback: TypeAlias = Callable[[int], object]
"""What the pipeline calls, on the event loop, with the number of bytes that it just finished."""


def check_progress(progress: Progress) -> None:
    is_function = callable(progress) and not inspect.iscoroutinefunction(progress)
    if not (progress is None or isinstance(progress, bool) or is_function):
        raise TypeError(
            "progress must be True, or a non-async function of (done_bytes, total_bytes)"
        )


@asynccontextmanager
async def progress_reporter(
    progress: Progress, total: int, workers: ThreadPool
) -> AsyncIterator[ProgressCallback]:
    """Yield a callback that reports in the way that `progress` asks. A bar is closed on exit."""
    if callable(progress):
        done = 0
        failures: list[OSError] = []

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            try:
                if nbytes:
                    progress(done, total)
            except OSError as error:
                failures.append(error)
                raise

        progress(0, total)
        try:
            yield advance
        except AiotensorError:
            # In a save, the function runs inside the store's write, whose errors are translated.
            if not failures:
                raise
        if failures:
            raise failures.pop(0)
    elif progress:
        with await workers.run(_new_bar, total) as bar:
            yield bar.update
    else:
        yield lambda nbytes: None


def _new_bar(total: int) -> Any:
    from tqdm import tqdm  # slow to import, so it is imported on demand and in a worker

    class ByteBar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # otherwise tqdm starts a thread that outlives the call

    return ByteBar(total=total, unit="B", unit_scale=True, miniters=1)
