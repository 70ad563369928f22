"""A call that leaves something behind says so, and a call that was asked to stays quiet."""

import io
import warnings

import pytest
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
