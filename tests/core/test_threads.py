"""The fair semaphore's order of service, and the count of the cores that a process may use."""

import os
import threading
import time

import pytest

from aiotensor.core import threads
from aiotensor.core.threads import FairSemaphore


def test_an_owner_with_one_thread_does_not_wait_for_every_thread_of_another():
    semaphore, order, waiters = FairSemaphore(1), [], []

    def work(owner):
        semaphore.take(owner)
        order.append(owner)
        semaphore.give_back()

    semaphore.take("first")
    for owner in ["large", "large", "large", "small"]:
        waiters.append(threading.Thread(target=work, args=[owner]))
        waiters[-1].start()
        while sum(map(len, list(semaphore._waiting.values()))) < len(waiters):
            time.sleep(0.001)
    assert order == []
    semaphore.give_back()
    for thread in waiters:
        thread.join()
    assert order == ["large", "small", "large", "large"]
    semaphore.take("last")  # would block if the permit had not been freed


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
