"""A save refuses what a load would refuse, before it has done much work."""

import numpy
import pytest
import torch

import aiotensor
from aiotensor.format import limits
from aiotensor.tensors import source


def meta(gibibytes):
    return torch.empty(gibibytes << 30, dtype=torch.uint8, device="meta")


@pytest.mark.parametrize("make", [numpy.ones, torch.ones])
async def test_too_many_tensors_are_refused_before_any_is_described(path, monkeypatch, make):
    monkeypatch.setattr(limits, "TENSORS", 5)
    tensors = [make(1) for _ in range(6)]
    await aiotensor.save({"first": tensors[:5], "tied": tensors[:5]}, path)
    monkeypatch.setattr(source.StateSource, "_tensor_entry", None)
    with pytest.raises(aiotensor.LimitError, match="tensor count is 6"):
        await aiotensor.save({"a": tensors[:3], "b": tuple(tensors[3:])}, path)


@pytest.mark.filterwarnings("ignore::aiotensor.AiotensorWarning")
async def test_meta_tensors_that_no_load_would_allocate(path):
    for state in (meta(17), {"a": meta(9), "b": [meta(9)]}):
        with pytest.raises(aiotensor.LimitError, match="meta tensors"):
            await aiotensor.save(state, path)
    assert not list(path.parent.iterdir())
    tied = meta(16)
    await aiotensor.save({"a": tied, "b": tied}, path)


@pytest.mark.filterwarnings("ignore::aiotensor.AiotensorWarning")
async def test_a_writer_adds_up_its_meta_tensors(path):
    async with aiotensor.create(path) as writer:
        await writer.write("a", meta(9))
        with pytest.raises(aiotensor.LimitError, match="meta tensors"):
            await writer.write("b", meta(9))
    async with aiotensor.open(path) as checkpoint:
        assert list(checkpoint.tensors) == ["a"]


@pytest.mark.filterwarnings("ignore::aiotensor.AiotensorWarning")
@pytest.mark.parametrize("max_shard_bytes", [None, 16])
async def test_training_goes_on_with_tensors_that_have_no_data(path, max_shard_bytes):
    state = {"empty": torch.ones(0, 3), "meta": torch.ones(2, device="meta")}
    for rest in ({}, {"w": torch.ones(8)}):
        pending = await aiotensor.start_save(state | rest, path, max_shard_bytes=max_shard_bytes)
        for tensor in (state | rest).values():
            tensor.add_(1)
        await pending.wait()
        assert (await aiotensor.load(path))["empty"].shape == (0, 3)
