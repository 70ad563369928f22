"""Measures the fixed cost of a call without a `Client`, by loading four tensors of 4 KiB."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks import loaders
from benchmarks.fixtures import Fixtures
from benchmarks.loaders import check_tensors, import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall
from benchmarks.scenarios.remote import setup_minio
from harness import busy, lag

_REPEATS = 20
_CONCURRENT_LOADS = 200


async def _median_seconds(load: TimedCall, clock: Callable[[], float], params: Params) -> float:
    """Return the median time of `load` by `clock`. The first call is not counted."""
    times = []
    for _ in range(1 + _REPEATS):
        start = clock()
        state = load()
        if inspect.isawaitable(state):
            state = await state
        times.append(clock() - start)
        check_tensors(state, params)
    return median(times[1:])


def _repeated(case: Case) -> Case:
    """Return a case whose time is the median of many calls of `case` in one process."""

    def prepare(params: Params) -> TimedCall:
        return partial(_median_seconds, case.prepare(params), time.perf_counter, params)

    return Case(case.name, case.role, prepare)


def _prepare_s3_cpu(params: Params) -> TimedCall:
    load = partial(import_aiotensor(params).load, params["s3_url"])

    async def measure_cpu() -> str:
        seconds = await _median_seconds(load, busy.cpu_seconds, params)
        return f"{seconds * 1000:.1f} ms of CPU time for each load after the first"

    return measure_cpu


def _prepare_concurrent(params: Params) -> TimedCall:
    load = partial(import_aiotensor(params).load, f"{params['stem']}.aiot")

    async def load_all() -> str:
        threads_before = peak_threads = threading.active_count()
        start = time.perf_counter()
        async with lag.record_lag() as lags_ms:
            loads = asyncio.gather(*(load() for _ in range(_CONCURRENT_LOADS)))
            while not loads.done():
                await asyncio.wait([loads], timeout=lag.TICK_SECONDS)
                peak_threads = max(peak_threads, threading.active_count())
        seconds = time.perf_counter() - start
        for state in loads.result():
            check_tensors(state, params)
        return (
            f"{seconds:.2f} s, {peak_threads - threads_before} added threads, lag of "
            f"{lag.percentile(lags_ms, 0.99):.1f} ms at p99 and {max(lags_ms):.0f} ms at worst"
        )

    return load_all


def _setup(fixtures: Fixtures) -> Params:
    s3 = setup_minio(fixtures, "tiny")
    files = fixtures.files("tiny", "aiot", "safetensors")
    return s3 | files | {"s3_url": f"{s3['stem']}.aiot", "drivers": ["file", "s3"]}


SCENARIOS = [
    Scenario(
        "tiny",
        "Load 16 KiB without a client",
        _setup,
        [
            _repeated(loaders.aiotensor_load("aiotensor", "aiot")),
            _repeated(loaders.safetensors("mmap")),
            _repeated(loaders.safetensors("pread")),
            Case("aiotensor, from MinIO", "reference", _prepare_s3_cpu),
            Case(f"aiotensor, {_CONCURRENT_LOADS} files at once", "reference", _prepare_concurrent),
        ],
    )
]
