"""The options `select`, `root`, `flat`, `dtype`, `device` and `progress`, and `open`."""

import re

import numpy
import pytest
import torch

import aiotensor
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks, model

URL = "test://model"
STATE = {
    "model": {
        "layers.0.w": torch.zeros(2),
        "layers.1.w": torch.ones(2),
        "odd[1]": torch.full((2,), 2.0),
        "odd1": torch.full((2,), 3.0),
    },
    "optimizer": {"state": {0: {"step": torch.tensor(4)}}, "lr": 0.1},
}


@pytest.fixture
async def saved(store):
    await aiotensor.save(STATE, URL, metadata={"step": "4"})


@pytest.mark.parametrize(
    ("select", "names"),
    [
        ("layers.*", ["layers.0.w", "layers.1.w"]),
        ("*.w", ["layers.0.w", "layers.1.w"]),
        ("odd[1]", ["odd[1]"]),
        (["odd1", "layers.0.w", "odd1"], ["layers.0.w", "odd1"]),
        (re.compile(r"layers\.1\.w|odd"), ["layers.1.w"]),
        (lambda name: "odd" in name, ["odd[1]", "odd1"]),
        ([], []),
    ],
)
async def test_select(saved, select, names):
    loaded = await aiotensor.load(URL, root="model", select=select)
    assert_same(loaded, {name: STATE["model"][name] for name in names})


@pytest.mark.parametrize("select", ["nothing.*", ["model.odd1", "lr"], re.compile("model")])
async def test_a_pattern_that_matches_nothing_is_an_error(saved, select):
    with pytest.raises(ValueError, match="matches no tensor"):
        await aiotensor.load(URL, select=select)


async def test_other_tensors_are_not_fetched(store):
    await aiotensor.save(blocks(20), URL)
    await aiotensor.load(URL, select=["block.3", "block.5"])
    assert store.read_nbytes < 2.2 * MIB


async def test_root_and_flat(saved):
    assert_same(await aiotensor.load(URL, root="optimizer"), STATE["optimizer"])
    assert_same(await aiotensor.load(URL, root="optimizer.state.0"), {"step": torch.tensor(4)})
    assert_same(await aiotensor.load(URL, root="model.layers.1"), {"w": torch.ones(2)})
    assert await aiotensor.load(URL, root="optimizer.lr") == 0.1
    assert list(await aiotensor.load(URL, root="optimizer", flat=True)) == ["state.0.step"]
    with pytest.raises(ValueError, match="names nothing"):
        await aiotensor.load(URL, root="mod")


async def test_the_root_of_a_state_dict_loads_into_its_submodule(store):
    network = torch.nn.ModuleDict({"norm": torch.nn.BatchNorm1d(2)})
    await aiotensor.save(network.state_dict(), URL)
    part = await aiotensor.load(URL, root="norm")
    assert_same(part, network["norm"].state_dict())
    assert part._metadata == network["norm"].state_dict()._metadata


async def test_paths_that_share_a_flat_name(store):
    state = {"a.b": torch.zeros(1), "a": {"b": torch.ones(1)}, "c": torch.ones(2)}
    await aiotensor.save(state, URL)
    assert_same(await aiotensor.load(URL), state)
    assert list(await aiotensor.load(URL, select="c")) == ["c"]
    assert (await aiotensor.verify(URL)).checked == ["a.b", "a.b", "c"]
    for options in ({"flat": True}, {"select": "a.b"}, {"root": "a"}):
        with pytest.raises(ValueError, match=r"several|different"):
            await aiotensor.load(URL, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, "bfloat16"])
async def test_dtype_casts_only_real_floats(store, dtype):
    kept = (torch.int64, torch.bool, torch.float8_e4m3fn, torch.complex64)
    state = {str(other): torch.ones(3).to(other) for other in kept}
    state |= {"random": numpy.ones(2), "w": torch.randn(3 * MIB + 1)}
    await aiotensor.save(state, URL)
    assert_same(await aiotensor.load(URL, dtype=dtype), state | {"w": state["w"].bfloat16()})


async def test_dtype_as_a_function(store):
    tied = torch.randn(5)
    await aiotensor.save({"a": tied, "b": tied, "count": torch.tensor([3])}, URL)

    def choose(name, info):
        return torch.float64 if name == "a" or info.dtype == "int64" else None

    expected = {"a": tied.double(), "b": tied, "count": torch.tensor([3.0]).double()}
    assert_same(await aiotensor.load(URL, dtype=choose), expected)


async def test_the_meta_device_fetches_no_data(store):
    await aiotensor.save(model(), URL)
    loaded = await aiotensor.load(URL, device="meta", dtype=torch.half)
    assert loaded["embed"].is_meta and loaded["embed"].shape == model()["embed"].shape
    assert loaded["embed"].dtype == torch.half
    assert store.read_nbytes < MIB


async def test_progress_counts_up_to_the_total(store, capsys):
    total = sum(tensor.nbytes for tensor in model().values())
    for call in (
        lambda **o: aiotensor.save(model(), URL, **o),
        lambda **o: aiotensor.load(URL, **o),
    ):
        seen = []
        await call(progress=lambda *counts, seen=seen: seen.append(counts))
        assert seen == sorted(set(seen)) and len(seen) > 2
        assert (seen[0], seen[-1]) == ((0, total), (total, total))
        await call(progress=True)
        assert "100%" in capsys.readouterr().err


async def test_open_reads_only_the_index(store):
    receipt = await aiotensor.save(model(), URL, metadata={"step": "4"})
    assert (receipt.url, receipt.nbytes) == (URL, len(store.objects[URL]))
    async with aiotensor.open(URL) as checkpoint:
        assert len(store.reads) == 2
        assert (checkpoint.format, checkpoint.metadata) == ("aiot", {"step": "4"})
        assert checkpoint.digest == receipt.digest
        assert checkpoint.tensors["bias"] == aiotensor.TensorInfo("float32", (3,), 12)
        assert_same(await checkpoint.get("bias"), model()["bias"])
        with pytest.raises(ValueError, match="did you mean 'embed'"):
            await checkpoint.get("embeds")
    with pytest.raises(ValueError, match="closed"):
        await checkpoint.get("bias")
