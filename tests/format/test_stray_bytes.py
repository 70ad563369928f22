"""No reader passes over bytes or tensors that its index does not explain."""

import io
import json
import re
import struct

import cbor2
import pytest
import safetensors.torch
import torch

import aiotensor
from aiotensor import AiotensorWarning, FormatError
from tests.format.test_foreign_formats import write_with_tensorizer
from tests.support.compare import assert_same, raw
from tests.support.forge import safetensors_file, saved

STATE = {"a": torch.ones(3), "b": torch.arange(100.0), "c": torch.zeros(2)}


def load(file, **options):
    return aiotensor.sync.load(io.BytesIO(file), **options)


def follow_advice(file, message):
    return file[: int(re.search(r"truncate the file to (\d+) bytes", str(message))[1])]


def burnpack_file(offsets, *, is_aligned=True, after_index=b""):
    tensors = {
        name: {"dtype": "F32", "shape": [len(STATE[name])], "data_offsets": [at, at + nbytes]}
        for name, at in offsets.items()
        for nbytes in [STATE[name].nbytes]
    }
    index = cbor2.dumps({"tensors": tensors}) + after_index
    head, data = struct.pack("<4sHI", b"NRUB", 1, len(index)) + index, b""
    for name, at in offsets.items():
        data = data.ljust(at, b"\0") + raw(STATE[name])
    return head + bytes(-len(head) % 256 * is_aligned) + data


@pytest.mark.parametrize("format", ["safetensors", "tvm", "unaligned burnpack"])
def test_trailing_bytes_are_refused_with_advice_that_works(format):
    if format == "unaligned burnpack":  # read as an aligned file, it would give wrong weights
        file = burnpack_file({"a": 0, "b": 12, "c": 412}, is_aligned=False)
    else:
        file = saved(STATE, format=format)
    file += b"mark" * 100
    with pytest.raises(FormatError, match="400 bytes after its last tensor") as caught:
        load(file)
    assert_same(load(follow_advice(file, caught.value)), STATE)


@pytest.mark.parametrize("format", ["tensorizer", "burnpack"])
def test_trailing_bytes_that_the_format_tolerates_are_a_warning(path, format):
    if format == "tensorizer":
        file = write_with_tensorizer(path, STATE).read_bytes() + b"mark"
    else:
        file = saved(STATE, format=format) + b"mark"
    with pytest.warns(AiotensorWarning, match="4 bytes after") as caught:
        assert_same(load(file), STATE)
    assert_same(load(follow_advice(file, caught[0].message)), STATE)
    with pytest.warns(AiotensorWarning, match="4 bytes after"):
        aiotensor.sync.verify(io.BytesIO(file))
    with pytest.raises(aiotensor.IntegrityError, match="cannot be verified"):
        load(file, verify="required")
    path.write_bytes(file)
    aiotensor.sync.save(STATE, path, prune=True)  # replacing the file is no cause for a warning


@pytest.mark.parametrize("zeroed", [(57, 65), (41, 73), (41, 4096), (9, 73 + (256 << 10))])
def test_a_tensorizer_file_with_a_zeroed_header(path, zeroed):
    file = bytearray(write_with_tensorizer(path, STATE).read_bytes())
    file[slice(*zeroed)] = bytes(len(range(*zeroed)))
    with pytest.raises(FormatError, match="the index"):
        load(file)


def test_a_tensorizer_index_that_lost_its_last_entry(path):
    shorter = write_with_tensorizer(path, {"a": STATE["a"]}).read_bytes()
    file = write_with_tensorizer(path, STATE).read_bytes()
    index_end = 73 + (256 << 10)
    with pytest.raises(FormatError, match="lists 1 tensors, but"):
        load(shorter[:index_end] + file[index_end:])
    assert load(write_with_tensorizer(path, {}).read_bytes()) == {}


def test_a_burnpack_index_that_lost_a_tensor():
    with pytest.warns(AiotensorWarning, match="756 bytes between"):
        assert list(load(burnpack_file({"a": 0, "c": 768}))) == ["a", "c"]
    with pytest.raises(FormatError, match="more data follows"):
        load(burnpack_file({"a": 0}, after_index=cbor2.dumps("scalars")))


@pytest.fixture
def index_with(tmp_path):
    """A function that writes an index for two shards, and returns its folder."""
    safetensors.torch.save_file({"a": STATE["a"], "b": STATE["b"]}, tmp_path / "1.safetensors")
    safetensors.torch.save_file({"c": STATE["c"]}, tmp_path / "2.safetensors")

    def index_with(**shards):
        weight_map = {name: f"{number}.safetensors" for name, number in shards.items()}
        index = tmp_path / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": weight_map}))
        return tmp_path

    return index_with


async def test_a_tensor_that_the_shard_index_does_not_list(index_with):
    folder = index_with(a=1, c=2)
    with pytest.warns(AiotensorWarning, match=r"unlisted tensors 'b'.*'1\.safetensors'"):
        assert list(await aiotensor.load(folder)) == ["a", "c"]
    with pytest.warns(AiotensorWarning, match="unlisted tensors 'b'"):
        await aiotensor.convert(folder, io.BytesIO())
    assert list(await aiotensor.load(folder, select="a*")) == ["a"]


async def test_a_tensor_that_its_shard_lacks(index_with):
    with pytest.raises(FormatError, match="remove 'x', 'y' from the index's weight_map"):
        await aiotensor.load(index_with(a=1, b=1, c=2, x=1, y=2))
    with pytest.raises(FormatError, match=r"it is in '1\.safetensors'"):
        await aiotensor.load(index_with(a=1, b=2, c=2))


@pytest.mark.parametrize("label", ["F6_E2M3", "F6_E3M2"])
async def test_float6_loads_as_bytes_and_is_written_back(tmp_path, path, label):
    header = {
        "w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]},
        "q": {"dtype": label, "shape": [2, 4], "data_offsets": [12, 18]},
    }
    file = safetensors_file(header, raw(STATE["a"]) + bytes(range(6)))
    expected = {"w": STATE["a"], "q": torch.arange(6, dtype=torch.uint8)}
    assert_same(await aiotensor.load(io.BytesIO(file)), expected)
    await aiotensor.convert(io.BytesIO(file), path)
    await aiotensor.convert(path, copy := tmp_path / "copy.safetensors")
    assert_same(await aiotensor.load(copy, verify="required"), expected)
    async with aiotensor.open(copy) as checkpoint:
        assert checkpoint.tensors["q"] == aiotensor.TensorInfo("uint8", (6,), 6, label, (2, 4))
    with safetensors.safe_open(copy, "pt") as theirs:
        found = theirs.get_slice("q")
        assert (found.get_dtype(), found.get_shape()) == (label, [2, 4])
    header["q"]["shape"] = [9]
    with pytest.raises(FormatError, match="whole bytes"):
        await aiotensor.load(io.BytesIO(safetensors_file(header, bytes(18))))
