"""aiotensor leaves the application's process as it found it.

These tests cover the garbage collector, the scheduling policy, the switch for huge pages, and the
local variables of the application's frames in a traceback.
"""

import gc
import io
import mmap
import os
import posixpath
import subprocess
import sys
import traceback

import pytest
import torch

import aiotensor
from aiotensor.format.native import nodes
from aiotensor.tensors import ops
from tests.support.forge import saved
from tests.support.samples import MIB, blocks


def collector_state():
    return gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("count", [3, 3000])
async def test_the_collector_is_untouched_while_an_index_is_parsed(monkeypatch, is_enabled, count):
    file, seen = saved(blocks(count, 8)), []

    def fail(*_):
        seen.append(collector_state())
        raise aiotensor.FormatError("damaged")

    monkeypatch.setattr(nodes, "decode", fail)
    gc.enable() if is_enabled else gc.disable()
    before = collector_state()
    try:
        with pytest.raises(aiotensor.FormatError):
            await aiotensor.load(io.BytesIO(file))
        assert collector_state() == before
    finally:
        gc.enable()
    assert seen == [before]


FIRST_USE = """
import gc, sys, torch, aiotensor
calls = []
for name in ("disable", "freeze", "unfreeze", "set_threshold"):
    setattr(gc, name, lambda *args, name=name: calls.append(name))
aiotensor.sync.save({"w": torch.ones(3)}, sys.argv[1])
aiotensor.sync.load(sys.argv[1])
print(calls)
"""


def test_the_first_use_of_a_store_leaves_the_collector_alone(folder):
    command = [sys.executable, "-c", FIRST_USE, f"{folder}/model.aiot"]
    assert subprocess.check_output(command, text=True).strip() == "[]"


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_callbacks_and_their_children_keep_the_scheduling_policy(path):
    aiotensor.sync.save({"w": torch.ones(3)}, path)
    policies = []

    def transform(name, tensor):
        child = [sys.executable, "-c", "import os; print(os.sched_getscheduler(0))"]
        policies.extend([os.sched_getscheduler(0), int(subprocess.check_output(child))])
        return tensor

    aiotensor.sync.load(path, transform=transform)
    assert policies == [os.sched_getscheduler(0)] * 2


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
@pytest.mark.parametrize("dtype", [None, torch.float64], ids=["tensors", "staging buffers"])
@pytest.mark.parametrize("setting", ["0", "1"])
async def test_huge_pages_have_a_switch(path, monkeypatch, setting, dtype):
    await aiotensor.save({name: torch.ones(MIB) for name in "abc"}, path)
    advised = set()

    class Recording(mmap.mmap):
        def madvise(self, advice, *span):
            advised.add(advice)
            super().madvise(advice, *span)

    monkeypatch.setattr(mmap, "mmap", Recording)
    monkeypatch.setattr(ops, "_madvise", lambda start, nbytes, advice: advised.add(advice))
    monkeypatch.setenv("AIOTENSOR_HUGE_PAGES", setting)
    await aiotensor.load(path, dtype=dtype)
    assert advised - {mmap.MADV_DONTNEED} == ({mmap.MADV_HUGEPAGE} if setting == "1" else set())


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_only_our_own_frames_lose_their_locals(path, is_blocking):
    await aiotensor.save({"w": torch.ones(3)}, path)

    def transform(name, tensor):
        clue = f"while transforming {name}"
        return posixpath.join(clue, 7)  # raises inside a library that the caller called

    with pytest.raises(TypeError) as raised:
        if is_blocking:
            aiotensor.sync.load(path, transform=transform)
        else:
            await aiotensor.load(path, transform=transform)
    frames = {f.f_code.co_name: f for f, _ in traceback.walk_tb(raised.value.__traceback__)}
    assert frames["transform"].f_locals["clue"] == "while transforming w"
    assert frames["join"].f_locals["a"] == "while transforming w"
    assert not frames["load"].f_locals
