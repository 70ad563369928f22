"""What a load does to the garbage collector."""

import gc
import io
import os

import pytest

import aiotensor
from aiotensor import _collector
from aiotensor.format.native import nodes
from tests.support.forge import saved
from tests.support.samples import blocks


def is_collecting():
    return gc.isenabled() and gc.get_threshold()[0] > 0


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize(("count", "is_paused"), [(3, False), (3000, True)])
async def test_it_is_paused_only_for_a_large_index_and_left_as_it_was(
    monkeypatch, is_enabled, count, is_paused
):
    file, seen = saved(blocks(count, 8)), []

    def fail(*_):
        seen.append(is_collecting())
        raise aiotensor.FormatError("damaged")

    monkeypatch.setattr(nodes, "decode", fail)
    gc.enable() if is_enabled else gc.disable()
    try:
        with pytest.raises(aiotensor.FormatError):
            await aiotensor.load(io.BytesIO(file))
        assert is_collecting() == is_enabled
    finally:
        gc.enable()
    assert seen == [is_enabled and not is_paused]


def test_what_the_program_does_during_a_pause_stands():
    before = gc.get_threshold()
    try:
        with _collector.paused():
            gc.disable()
            gc.set_threshold(1234)
        assert (gc.isenabled(), gc.get_threshold()) == (False, (1234, *before[1:]))
    finally:
        gc.enable()
        gc.set_threshold(*before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_pause_collects():
    with _collector.paused():
        if not (child := os.fork()):
            os._exit(0 if is_collecting() else 1)
        assert not is_collecting()
    assert os.waitpid(child, 0)[1] == 0
