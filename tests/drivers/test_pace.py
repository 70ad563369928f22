"""How many batches `Pace` keeps in flight. The tests simulate a link with a fake clock."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
import torch

import aiotensor
from aiotensor.core.threads import available_cores
from aiotensor.drivers import pace as pace_module
from aiotensor.drivers.pace import Pace
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks

BATCH = 8 * MIB


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, process_time=lambda: 0.0)
    monkeypatch.setattr(pace_module, "time", clock)
    return clock


async def admitted(pace, nbytes=BATCH):
    """The flights that can start at once, up to 100."""
    flights = []
    while len(flights) < 100:
        starting = asyncio.create_task(pace.start(nbytes))
        await asyncio.sleep(0)
        if starting.cancel():
            await asyncio.wait([starting])
            break
        flights.append(starting.result())
    return flights


async def having_seen(clock, seconds):
    pace = Pace(cores=2)
    flight = await pace.start(BATCH)
    clock.now += seconds
    pace.note_arrival(flight)
    pace.end(flight)
    return pace


@pytest.mark.parametrize(("seconds", "count"), [(0.001, 3), (0.02, 4), (0.1, 17), (1, 100)])
async def test_the_slower_the_link_the_more_at_once(clock, seconds, count):
    assert len(await admitted(await having_seen(clock, seconds))) == count


async def test_a_slow_link_is_filled_before_anything_arrives(clock):
    pace = Pace(cores=2)
    assert len(await admitted(pace)) == 3
    clock.now += 0.1
    assert len(await admitted(pace)) == 14


async def test_batches_that_slow_one_another_do_not_bring_more(clock):
    pace = await having_seen(clock, 0.005)
    for _ in range(20):
        flights = await admitted(pace)
        assert len(flights) == 3
        clock.now += 0.015
        for flight in flights:
            pace.note_arrival(flight)
            pace.end(flight)


async def test_a_straggler_does_not_bring_more(clock):
    pace = await having_seen(clock, 0.02)
    for _ in range(5):
        straggler, *others = await admitted(pace)
        assert len(others) <= 4
        clock.now += 0.02
        for flight in others:
            pace.note_arrival(flight)
            pace.end(flight)
        clock.now += 0.1
        pace.note_arrival(straggler)
        pace.end(straggler)


async def test_a_fast_link_that_turns_slow_is_filled_again(clock):
    pace = await having_seen(clock, 0.005)
    for _ in range(3):
        flights = await admitted(pace)
        clock.now += 0.1
        for flight in flights:
            pace.note_arrival(flight)
            pace.end(flight)
    assert len(flights) == 17


async def test_stalled_batches_make_room(clock):
    pace = await having_seen(clock, 0.005)
    await admitted(pace)
    waiting = asyncio.create_task(pace.start(BATCH))
    await asyncio.sleep(0.02)
    assert not waiting.done()
    clock.now += 0.1
    await waiting


async def test_small_reads_neither_wait_nor_count(clock):
    pace = await having_seen(clock, 0.1)
    flights = await admitted(pace, 4096)
    assert len(flights) == 100
    pace.note_arrival(flights[0])
    assert len(await admitted(pace)) == 17


async def test_many_loads_from_a_fast_server_are_not_all_under_way_at_once(store, clock):
    await aiotensor.save(state := blocks(2), "test://host/adapter")
    async with aiotensor.Client() as client:
        calls = (aiotensor.load("test://host/adapter", client=client) for _ in range(100))
        for loaded in await asyncio.gather(*calls):
            assert_same(loaded, state)
    assert store.peak_nbytes <= (max(2, available_cores()) + 1) * 3 * MIB


async def test_a_concurrency_that_the_caller_sets_is_kept_to(store, clock):
    await aiotensor.save(blocks(8, 8 * MIB), "test://host/model")
    store.concurrency = 8
    store.before_read = lambda *_: asyncio.sleep(0.1)
    await aiotensor.load("test://host/model", storage_options={"concurrency": 8})
    assert store.peak_active == 8


@pytest.mark.parametrize("is_computing", [False, True])
async def test_openings_keep_their_places_for_a_while_if_the_process_computes(clock, is_computing):
    clock.process_time = itertools.count(step=is_computing).__next__
    pace, entered = Pace(cores=1), asyncio.Event()

    async def third():
        async with pace.opening():
            entered.set()

    async with pace.opening(), pace.opening():
        waiting = asyncio.create_task(third())
        for _ in range(5):  # each of these timers ends after one of the pace's
            await asyncio.sleep(0.011)
        assert entered.is_set() != is_computing
        await waiting


async def test_round_trips_overlap_when_many_loads_open(store):
    await aiotensor.save({"w": torch.ones(3)}, "test://host/small")
    store.before_read = lambda *_: asyncio.sleep(0.2)
    at_first = 2 * max(2, available_cores())
    async with aiotensor.Client() as client:
        calls = (aiotensor.load("test://host/small", client=client) for _ in range(5 * at_first))
        await asyncio.gather(*calls)
    assert store.peak_active > 2 * at_first


async def test_openings_that_hang_do_not_stop_others(store):
    await aiotensor.save({"w": torch.ones(3)}, "test://host/small")
    await aiotensor.save(blocks(1), "test://host/hangs")
    store.before_read = lambda _, nbytes: asyncio.sleep(3600 * (nbytes > 4096))
    async with aiotensor.Client() as client:
        calls = [aiotensor.load("test://host/hangs", client=client) for _ in range(10)]
        hanging = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.05)
        assert list(await aiotensor.load("test://host/small", client=client)) == ["w"]
        hanging.cancel()
        await asyncio.wait([hanging])
        assert hanging.exception()
