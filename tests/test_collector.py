"""What a load does to the garbage collector."""

import gc
import io

import pytest

import aiotensor
from aiotensor.format.native import nodes
from tests.support.forge import saved
from tests.support.samples import blocks


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize(("count", "is_paused"), [(3, False), (3000, True)])
async def test_it_is_paused_only_for_a_large_index_and_left_as_it_was(
    monkeypatch, is_enabled, count, is_paused
):
    file, seen = saved(blocks(count, 8)), []

    def fail(*_):
        seen.append(gc.isenabled())
        raise aiotensor.FormatError("damaged")

    monkeypatch.setattr(nodes, "decode", fail)
    gc.enable() if is_enabled else gc.disable()
    try:
        with pytest.raises(aiotensor.FormatError):
            await aiotensor.load(io.BytesIO(file))
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
    assert seen == [is_enabled and not is_paused]
