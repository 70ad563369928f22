"""A call that leaves something behind says so, and a call that was asked to stays quiet."""

import argparse
import collections
import dataclasses
import io
import warnings

import numpy
import pytest
import safetensors.torch
import torch

import aiotensor
from aiotensor import AiotensorWarning
from tests.support.compare import assert_same

WEIGHTS = {"w": torch.ones(2)}
RUN = WEIGHTS | {"step": 3, "config": {"lr": 0.1}}


@pytest.mark.parametrize("options", [{"transform": lambda _, t: t}, {"rename": {}}])
async def test_a_save_that_flattens_as_a_side_effect_names_the_values(path, options):
    [option] = options
    with pytest.warns(AiotensorWarning, match=f"'step', 'config.lr'; {option} .* flat=True"):
        await aiotensor.save(RUN, path, **options)
    assert_same(await aiotensor.load(path), WEIGHTS)
    await aiotensor.save(RUN, path, flat=True, **options)
    await aiotensor.save(RUN, path, select="w", **options)
    await aiotensor.save(WEIGHTS | {"_extra_state": {"n": 1}}, path, **options)


async def test_a_conversion_that_renames_names_the_values(path):
    await aiotensor.save(RUN, path)
    with pytest.warns(AiotensorWarning, match="'step', 'config.lr'; rename"):
        await aiotensor.convert(path, io.BytesIO(), rename=str.upper)
    await aiotensor.convert(path, io.BytesIO(), rename=str.upper, flat=True)
    assert list(await aiotensor.load(path, rename=str.upper)) == ["W"]


async def test_a_flat_save_names_the_objects_that_hold_tensors(path):
    state = RUN | {"ema": torch.nn.Linear(1, 1), "stats": argparse.Namespace(mean=torch.ones(1))}
    for options in ({"flat": True}, {"select": "*"}):
        with pytest.warns(AiotensorWarning, match="tensors inside 'ema', 'stats'; put"):
            await aiotensor.save(state, path, **options)
    await aiotensor.save(state, path, select="w*")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@pytest.mark.parametrize(
    "holder",
    [
        argparse.Namespace(shadow=[torch.ones(1)]),
        argparse.Namespace(module=torch.nn.Linear(1, 1)),
        Slotted({"w": torch.ones(1)}),
        collections.deque([(torch.ones(1), 1.0)]),
    ],
)
async def test_a_flat_save_looks_into_attributes_and_containers(path, holder):
    loop = argparse.Namespace(library=torch)
    loop.itself = loop
    with pytest.warns(AiotensorWarning, match="tensors inside 'ema'; put"):
        await aiotensor.save(WEIGHTS | {"loop": loop, "ema": holder}, path, flat=True)


@pytest.fixture
def pickled_module(tmp_path):
    """A training checkpoint that has the module itself beside its optimizer's state."""
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2))
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    module(torch.arange(8.0).reshape(2, 1, 2, 2)).sum().backward()
    optimizer.step()
    module.stride = torch.tensor([8.0])
    state = {"epoch": 3, "ema": module, "optimizer": optimizer.state_dict()}
    torch.save(state, tmp_path / "last.pt")
    return tmp_path / "last.pt", dict(module.state_dict())


@pytest.mark.parametrize("suffix", ["safetensors", "aiot", "bpk"])
async def test_converting_a_pickled_module_as_advised_writes_its_weights(pickled_module, suffix):
    source, weights = pickled_module
    copy = source.with_suffix(f".{suffix}")
    with pytest.raises(TypeError, match=r"'ema' is a .*Sequential.*flat=True"):
        await aiotensor.convert(source, copy)
    with pytest.warns(AiotensorWarning, match=r"tensors 'ema\.stride'"):
        await aiotensor.convert(source, copy, flat=True)
    read = safetensors.torch.load_file if suffix == "safetensors" else aiotensor.sync.load
    written = read(copy)
    assert_same({name: written[f"ema.{name}"] for name in weights}, weights)


async def test_only_calls_that_would_want_a_tensor_hear_of_it(pickled_module):
    source, weights = pickled_module
    for options in ({}, {"select": "ema.*"}, {"select": lambda name: True}, {"root": "ema"}):
        with pytest.warns(AiotensorWarning, match="stride'"):
            await aiotensor.load(source, **options)
    await aiotensor.load(source, root="optimizer")
    await aiotensor.load(source, select=["optimizer.*", "ema.0.weight"])
    is_bias = {name: name.endswith("bias") for name in weights}
    loaded = await aiotensor.load(source, root="ema", select=is_bias.__getitem__)
    assert list(loaded) == ["0.bias", "1.bias"]


def test_flat_views_name_arrays_and_compound_tensors(tmp_path):
    state = RUN | {"table": numpy.ones(3), "thin": torch.eye(2).to_sparse()}
    torch.save(state, source := tmp_path / "m.pt")
    lost = "(?s)NumPy arrays 'table'.*tensors 'thin'"
    with pytest.warns(AiotensorWarning, match=lost):
        aiotensor.sync.load(source, flat=True)
    with pytest.warns(AiotensorWarning, match=lost):
        aiotensor.sync.convert(source, io.BytesIO(), flat=True)
    with pytest.warns(AiotensorWarning, match=lost), aiotensor.sync.open(source) as checkpoint:
        with pytest.warns(AiotensorWarning, match=lost) as caught:
            assert "w" in dict(checkpoint.stream())
        assert [warning.filename for warning in caught] == [__file__]
    assert aiotensor.sync.load(source).keys() == state.keys()


async def test_a_conversion_keeps_the_values_that_aiot_can_hold(tmp_path, path):
    state = WEIGHTS | {"seen": {1, 2}, "dtype": torch.float16, "table": numpy.arange(3.0)}
    torch.save(state, tmp_path / "m.pt")
    await aiotensor.convert(tmp_path / "m.pt", path)
    assert_same(await aiotensor.load(path), state)


@pytest.mark.parametrize("name", ["m.gguf", "m.NPZ", "m.h5", "m.ckpt"])
async def test_the_suffix_of_another_format(tmp_path, path, name):
    await aiotensor.save(WEIGHTS, path)
    with pytest.warns(AiotensorWarning, match=f"does not write {name[1:]} files"):
        await aiotensor.save(WEIGHTS, tmp_path / name)
    with pytest.warns(AiotensorWarning, match="format='aiot'"):
        await aiotensor.convert(path, tmp_path / name)
    assert (tmp_path / name).read_bytes() == path.read_bytes()
    await aiotensor.save(WEIGHTS, tmp_path / name, format="aiot")
    await aiotensor.save(WEIGHTS, tmp_path / "step.1000")


async def test_a_background_save_warns_once_and_at_its_start(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pending = await aiotensor.start_save(WEIGHTS, tmp_path / "m.npz")
        assert [warning.filename for warning in caught] == [__file__]
        await pending.wait()
    assert len(caught) == 1


@pytest.mark.parametrize("source", ["a.aiot", "a.safetensors"])
@pytest.mark.parametrize("max_shard_bytes", [None, 4])
async def test_a_conversion_keeps_blake3(tmp_path, path, source, max_shard_bytes):
    source = tmp_path / source
    await aiotensor.save(WEIGHTS, source, checksum="blake3", max_shard_bytes=max_shard_bytes)
    await aiotensor.convert(source, between := tmp_path / "b.safetensors")
    receipt = await aiotensor.convert(between, path)
    assert_same(await aiotensor.load(path, expect=receipt.digest), WEIGHTS)
    receipt = await aiotensor.convert(source, path, checksum="xxh3")
    with pytest.raises(aiotensor.IntegrityError, match="blake3"):
        await aiotensor.load(path, expect=receipt.digest)
    with pytest.warns(AiotensorWarning, match="loses the source's BLAKE3"):
        await aiotensor.convert(source, tmp_path / "c.bpk")
    await aiotensor.convert(source, tmp_path / "c.bpk", checksum="xxh3")


async def test_a_conversion_adds_no_blake3_of_its_own(tmp_path, path):
    await aiotensor.save(WEIGHTS, path)
    await aiotensor.convert(path, tmp_path / "copy.aiot")
    assert (tmp_path / "copy.aiot").read_bytes() == path.read_bytes()


async def test_metadata_that_is_not_unicode(path):
    with pytest.raises(ValueError, match="the metadata 'a' has text that is not valid Unicode"):
        await aiotensor.save(WEIGHTS, path, metadata={"a": "\udc80"})
