"""One contender, once. Runs in a fresh process and prints its figures as JSON."""

import asyncio
import gc
import inspect
import json
import mmap
import os
import resource
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch

from benchmarks.loaders import Job
from benchmarks.scenario import Params
from benchmarks.scenarios import BY_NAME
from harness import lag, memory, models


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def _read_into_cache(paths: list[str]) -> None:
    """By copying: in a virtual machine, the first to touch a page that the disk filled pays."""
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
    """A virtual machine may hand free pages back to its host, and getting them again costs
    more than any load. That cost would fall on contenders at random."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as pages:
        pages.madvise(mmap.MADV_HUGEPAGE)
        pages[:: mmap.PAGESIZE] = b"1" * -(-nbytes // mmap.PAGESIZE)


async def _timed(job: Job, on_gpu: bool, with_ticker: bool) -> tuple[Any, float, list[float]]:
    start = time.perf_counter()
    result, lateness = job(), []
    if inspect.isawaitable(result):
        async with lag.ticking() if with_ticker else nullcontext([]) as lateness:
            result = await result
    if on_gpu:
        torch.cuda.synchronize()
    return result, time.perf_counter() - start, lateness


async def measure(job: Job, params: Params) -> dict[str, Any]:
    on_gpu = params.get("device") == "cuda"
    if on_gpu:
        torch.ones(1, device="cuda").item()  # the context is not any contender's cost
    if not params["ticking"]:
        gc.collect()
    _read_into_cache(params["warm"])
    _evict_from_cache(params.get("evicted", []))
    _touch_free_memory(min(params["nbytes"], 1 << 30) * 2)
    resident, cpu = memory.reset_peak(), _cpu_seconds()
    result, seconds, lateness = await _timed(job, on_gpu, params["ticking"])
    figures = {
        "seconds": result if isinstance(result, float) else seconds,
        "cpu_seconds": _cpu_seconds() - cpu,
        "peak_nbytes": memory.peak_nbytes() - resident,
        "lateness": lateness,
        "finding": result if isinstance(result, str) else None,
    }
    if isinstance(result, dict) and models.fingerprint(result) != params["fingerprint"]:
        raise SystemExit("the tensors that were loaded are not the ones that were saved")
    return figures


if __name__ == "__main__":
    scenario, number, params = json.loads(sys.argv[1])
    job = BY_NAME[scenario].contenders[number].prepare(params)
    print(json.dumps(asyncio.run(measure(job, params))), flush=True)
    os._exit(0)  # some peers leave threads behind
