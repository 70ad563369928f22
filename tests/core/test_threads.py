"""Thread pools, and the count of the cores that a process may use."""

import asyncio
import os
import threading
from contextlib import ExitStack

import pytest
import torch

import aiotensor
from aiotensor.core import threads
from aiotensor.core.threads import ThreadPool


@pytest.fixture
def new_pool():
    with ExitStack() as cleanup:
        yield lambda limit, **options: cleanup.enter_context(ThreadPool("test", limit, **options))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aiotensor")]


@pytest.mark.parametrize("shared", [False, True])
async def test_a_pool_runs_as_many_jobs_at_once_as_its_limit(new_pool, shared):
    pool, barrier = new_pool(20, shared=shared), threading.Barrier(20, timeout=60)
    places = await asyncio.gather(*(pool.run(barrier.wait) for _ in range(100)))
    assert sorted(places) == sorted([*range(20)] * 5)
    assert len(our_threads()) == 20


async def test_a_blocked_pool_does_not_hold_up_another_that_shares_its_threads(new_pool):
    blocked, other, release = new_pool(2, shared=True), new_pool(2, shared=True), threading.Event()
    jobs = [blocked.submit(release.wait) for _ in range(5)]
    try:
        assert await other.run(int, "7") == 7
        assert not any(job.done() for job in jobs)
    finally:
        release.set()
    assert all(job.result() for job in jobs)


async def test_shared_pools_reuse_threads_and_the_last_one_ends_them(new_pool):
    pools = [new_pool(4, shared=True) for _ in range(50)]
    assert len({await pool.run(threading.get_ident) for pool in pools}) == 1
    for pool in pools[:-1]:
        pool.shutdown()
    assert await pools[-1].run(int, "7") == 7
    pools[-1].shutdown()
    assert not our_threads()


async def test_a_pool_of_one_keeps_to_one_thread(new_pool):
    pool = new_pool(1)
    assert len(set(await asyncio.gather(*(pool.run(threading.get_ident) for _ in range(200))))) == 1


async def test_a_pool_survives_a_system_without_threads(new_pool, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool = new_pool(4, shared=True)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        await pool.run(int)
    assert await pool.run(int, "7") == 7
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert await asyncio.gather(*(pool.run(int, n) for n in "123456")) == [1, 2, 3, 4, 5, 6]


async def test_calls_without_a_client_share_threads(path):
    await aiotensor.save({"w": torch.ones(3)}, path)
    seen = set()

    def transform(name, tensor):
        seen.update(our_threads())
        return tensor

    await asyncio.gather(*(aiotensor.load(path, transform=transform) for _ in range(200)))
    assert 0 < len(seen) <= 200  # each call has two pools, which would need 400


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_available_cores_respects_affinity_and_quota(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert threads.available_cores() == cores
