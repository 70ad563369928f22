"""How threads share the cores."""

import os
import threading
import time

import pytest

from aiotensor.core import threads
from aiotensor.core.threads import FairSemaphore


def test_an_owner_with_one_thread_does_not_wait_for_all_of_anothers():
    turns, order, threads = FairSemaphore(1), [], []

    def work(owner):
        turns.take(owner)
        order.append(owner)
        turns.give_back()

    turns.take("first")
    for owner in ["large", "large", "large", "small"]:
        threads.append(threading.Thread(target=work, args=[owner]))
        threads[-1].start()
        while sum(map(len, list(turns._waiting.values()))) < len(threads):
            time.sleep(0.001)
    assert order == []
    turns.give_back()
    for thread in threads:
        thread.join()
    assert order == ["large", "small", "large", "large"]
    turns.take("last")  # the one turn is free again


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
def test_the_cores_are_those_of_the_affinity_and_the_quota(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert threads.available_cores() == cores
