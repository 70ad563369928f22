"""Times one run of one case, inside the fresh process that `launch` started for it.

A forked process calls `run_task`. A new interpreter runs this module as a script, which prints the
figures as JSON. `launch` finds the timed work in py-spy's stacks by the function names `measure`
and `_timed`.
"""

import asyncio
import gc
import inspect
import json
import mmap
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import numpy
import torch

from benchmarks.loaders import check_tensors
from benchmarks.scenario import OwnFigures, Params, TimedCall
from benchmarks.scenarios import SCENARIOS_BY_NAME
from harness import busy, lag, memory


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
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    first_bytes = numpy.frombuffer(pages, numpy.uint8)[:: mmap.PAGESIZE]
    cores = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:  # NumPy releases the GIL, so the cores share the work
        list(pool.map(lambda part: numpy.copyto(part, 1), numpy.array_split(first_bytes, cores)))
    pages.madvise(mmap.MADV_DONTNEED)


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
    in_this_process = not params.get("new_interpreter")
    if in_this_process:
        _touch_free_memory(min(params["nbytes"], 1 << 30) * 2)
    with busy.busy_thread() if params["busy"] and in_this_process else nullcontext():
        # The alarm's default action ends the process, even while native code holds the GIL.
        signal.setitimer(signal.ITIMER_REAL, params.get("time_limit_seconds", 0))
        resident_before, cpu_before = memory.reset_peak(), busy.cpu_seconds()
        result, seconds, lags_ms = await _timed(call, on_gpu, params["measure_lag"])
        cpu_seconds = busy.cpu_seconds() - cpu_before
        signal.setitimer(signal.ITIMER_REAL, 0)
    figures = {
        "seconds": result if isinstance(result, float) else seconds,
        "cpu_seconds": cpu_seconds,
        "peak_nbytes": memory.peak_nbytes() - resident_before,
        "tensors_nbytes": params["nbytes"] if isinstance(result, dict) else None,
        "lags_ms": lags_ms,
        "summary": result if isinstance(result, str) else None,
    }
    if isinstance(result, dict):
        check_tensors(result, params)
    return figures | asdict(result) if isinstance(result, OwnFigures) else figures


def run_task(task: str) -> dict[str, Any]:
    """Prepare and measure a case. `task` is the JSON list [scenario name, case index, params]."""
    scenario_name, case_index, params = json.loads(task)
    case = SCENARIOS_BY_NAME[scenario_name].cases[case_index]
    if case.suffix:
        # MinIO stores an object in a folder of that name.
        name = f"{os.path.basename(params['stem'])}.{case.suffix}"
        paths = params["cached_paths"]
        params["cached_paths"] = [path for path in paths if name in path.split("/")] or paths
    return asyncio.run(measure(case.prepare(params), params))


if __name__ == "__main__":
    print(json.dumps(run_task(sys.argv[1])), flush=True)
    os._exit(0)  # a normal exit would wait for the threads that some peers leave running
