"""What a call on part of a sharded checkpoint opens, and what it counts against the limits."""

import io

import pytest
import torch

import aiotensor
from aiotensor.format import limits
from tests.support.compare import assert_same


async def test_convert_needs_other_shards_only_for_their_metadata(tmp_path):
    state = {"a": torch.ones(4), "b": torch.zeros(4)}
    await aiotensor.save(state, source := tmp_path / "m.safetensors", max_shard_bytes=16)
    max(tmp_path.glob("m-*")).unlink()
    await aiotensor.convert(source, copy := io.BytesIO(), select=iter(["a"]), metadata={})
    assert_same(await aiotensor.load(io.BytesIO(copy.getvalue())), {"a": state["a"]})
    with pytest.raises(aiotensor.NotFoundError):
        await aiotensor.convert(source, io.BytesIO(), select="a")


async def test_columns_of_tied_tensors_count_by_their_own_size(path, monkeypatch):
    whole = torch.arange(4096.0).reshape(64, 64)
    await aiotensor.save(dict.fromkeys("abc", whole), path, max_shard_bytes=1000)
    monkeypatch.setattr(limits, "DATALESS_NBYTES", 100)
    slices = {name: (slice(None), slice(at, at + 2)) for at, name in enumerate("abc")}
    expected = {name: whole[index] for name, index in slices.items()}
    assert_same(await aiotensor.load(path, slices=slices), expected)
    with pytest.raises(aiotensor.LimitError):
        await aiotensor.load(path, slices={"a": slice(1, None)})
