"""Times one run of one case, inside the fresh process that `launch` started for it.

A forked process calls `run_task`. A new interpreter runs this module as a script, which prints the
figures as JSON. `launch` finds the timed work in py-spy's stacks by the function names `measure`
and `_timed`.
"""

import asyncio
import gc
import inspect
import json
import math
import mmap
import os
import resource
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch

from benchmarks.scenario import Params, TimedCall
from benchmarks.scenarios import SCENARIOS_BY_NAME
from harness import lag, memory, models


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def _read_into_cache(paths: list[str]) -> None:
    """Put files in the page cache by copying their bytes out.

    Asking the kernel to read ahead is not enough: in a virtual machine, the first process to touch
    a page that the disk filled pays extra for it.
    """
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb") as file:
            while file.readinto(buffer):
                pass


def _evict_from_cache(paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _touch_free_memory(nbytes: int) -> None:
    """Write to `nbytes` of new memory, and free it again.

    A virtual machine may return free pages to its host, and getting them back costs more than any
    load. Without this step, that cost would fall on random runs.
    """
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        pages[:: mmap.PAGESIZE] = b"1" * math.ceil(nbytes / mmap.PAGESIZE)


async def _timed(
    call: TimedCall, on_gpu: bool, measure_lag: bool
) -> tuple[Any, float, list[float]]:
    """Return the call's result, its duration in seconds, and any event loop lags in ms."""
    start = time.perf_counter()
    result, lags_ms = call(), []
    if inspect.isawaitable(result):
        ticker = lag.record_lag() if measure_lag else nullcontext([])
        async with ticker as lags_ms:
            result = await result
    if on_gpu:
        torch.cuda.synchronize()
    return result, time.perf_counter() - start, lags_ms


async def measure(call: TimedCall, params: Params) -> dict[str, Any]:
    """Put the machine in a known state, time `call`, check its result and return the figures."""
    on_gpu = params.get("device") == "cuda"
    if on_gpu:
        torch.ones(1, device="cuda").item()  # create the CUDA context outside the timing
    if not params["measure_lag"]:
        gc.collect()
    _read_into_cache(params["cached_paths"])
    _evict_from_cache(params.get("uncached_paths", []))
    _touch_free_memory(min(params["nbytes"], 1 << 30) * 2)
    resident_before, cpu_before = memory.reset_peak(), _cpu_seconds()
    result, seconds, lags_ms = await _timed(call, on_gpu, params["measure_lag"])
    figures = {
        "seconds": result if isinstance(result, float) else seconds,
        "cpu_seconds": _cpu_seconds() - cpu_before,
        "peak_nbytes": memory.peak_nbytes() - resident_before,
        "lags_ms": lags_ms,
        "summary": result if isinstance(result, str) else None,
    }
    if isinstance(result, dict) and models.fingerprint(result) != params["fingerprint"]:
        raise SystemExit("the tensors that were loaded are not the ones that were saved")
    return figures


def run_task(task: str) -> dict[str, Any]:
    """Prepare and measure a case. `task` is the JSON list [scenario name, case index, params]."""
    scenario_name, case_index, params = json.loads(task)
    call = SCENARIOS_BY_NAME[scenario_name].cases[case_index].prepare(params)
    return asyncio.run(measure(call, params))


if __name__ == "__main__":
    print(json.dumps(run_task(sys.argv[1])), flush=True)
    os._exit(0)  # a normal exit would wait for the threads that some peers leave running
