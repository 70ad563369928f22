"""Files from `torch.save` in both layouts, including views and malicious pickles."""

import argparse
import collections
import io
import json
import os
import pickle
import sys
import zipfile

import numpy
import pytest
import torch

import aiotensor
from tests.support.compare import assert_same
from tests.support.samples import MIB, flipped, model, noise
from tests.support.torch_files import torch_saved

URL = "test://model"
LAYOUTS = pytest.mark.parametrize("is_zip", [True, False])


def load(data, **options):
    return aiotensor.sync.load(io.BytesIO(data), **options)


def repacked(data, compression=zipfile.ZIP_STORED, **replacements):
    """Rewrite a zip archive. A keyword such as `data_pkl` replaces the entry `data.pkl`."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(
                name, replacements.get(name.rpartition("/")[2].replace(".", "_"), old.read(name))
            )
    return file.getvalue()


@LAYOUTS
@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_a_training_checkpoint(is_zip, protocol):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
    state["non_tensors"] = [
        None,
        2**80,
        b"\xff",
        b"",
        "é",
        {(1, 2): 0.5},
        {f"k{n}": n for n in range(20_000)},
    ]
    loaded = load(torch_saved(state, is_zip, pickle_protocol=protocol))
    assert_same(loaded, state)
    assert loaded["model"]._metadata == state["model"]._metadata


@LAYOUTS
@pytest.mark.parametrize("verify", [True, False])
async def test_views_of_one_storage_are_fetched_once(store, is_zip, verify):
    flat = noise(3 * MIB, torch.float32)
    square = flat[: 1024 * 1024].view(1024, 1024)
    state = {
        "all": flat,
        "tied": flat,
        "start": flat[:10],
        "end": flat[-10:],
        "transposed": square.T,
        "stepped": square[3::7, 5::11],
        "expanded": flat[7:9].expand(5, 2),
        "windows": flat[:5000].unfold(0, 900, 7),
        "conj": torch.tensor([5 + 6j]).conj(),
        "neg": torch.tensor([5 + 6j]).conj().imag,
    }
    store.objects[URL] = torch_saved(state, is_zip)
    async with aiotensor.Client(max_inflight_bytes=2 * MIB) as client:
        loaded = await aiotensor.load(URL, verify=verify, client=client)
        assert store.read_nbytes < flat.nbytes + MIB
        async with aiotensor.open(URL, verify=verify, client=client) as checkpoint:
            streamed = {name: tensor async for name, tensor in checkpoint.stream()}
    assert_same(loaded, state)
    assert_same({name: streamed[name] for name in state}, state)
    assert loaded["tied"] is loaded["all"] and loaded["start"].untyped_storage().nbytes() == 40


async def test_a_storage_is_verified_whole_before_any_of_it_is_returned(store):
    store.objects[URL] = flipped(torch_saved(model()), 9 * MIB)
    async with aiotensor.open(URL) as checkpoint:
        with pytest.raises(aiotensor.IntegrityError, match=r"'embed'.*CRC-32"):
            await checkpoint.get("embed", index=slice(10))
        with pytest.raises(aiotensor.IntegrityError):
            await anext(checkpoint.stream())
    store.reads.clear()
    await aiotensor.load(URL, select="embed", slices={"embed": slice(10)}, verify=False)
    assert store.read_nbytes < MIB


def test_deflated_and_big_endian_archives():
    state = {"w": torch.arange(6.0)[1:]}
    assert_same(load(packed := repacked(torch_saved(state), zipfile.ZIP_DEFLATED)), state)
    assert aiotensor.sync.verify(io.BytesIO(packed)).checked == ["w"]
    swapped = {"byteorder": b"big", "0": numpy.arange(6, dtype=">f4").tobytes()}
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        assert_same(load(repacked(torch_saved(state), compression, **swapped)), state)


class CreatesFolderWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@LAYOUTS
async def test_nothing_is_imported_or_called(tmp_path, is_zip, path):
    state = {
        "call": CreatesFolderWhenUnpickled(str(tmp_path / "created")),
        "args": argparse.Namespace(a=1),
        "array": numpy.ones(2),
        "sparse": torch.ones(2).to_sparse(),
        "counts": collections.Counter("aa"),
        "w": torch.ones(1),
    }
    loaded = load(data := torch_saved(state, is_zip))
    names = [value.name for value in loaded.values() if isinstance(value, aiotensor.Placeholder)]
    assert names == ["posix.mkdir"]
    assert loaded["counts"] == {"a": 2} and not (tmp_path / "created").exists()
    assert (
        load(repacked(torch_saved({}), data_pkl=b"cthis\ns\n.")).name == "this.s"
        and "this" not in sys.modules
    )
    with pytest.raises(TypeError, match="'call'"):
        await aiotensor.convert(io.BytesIO(data), path)


def doubling_pickle(times):
    """Return a small pickle whose tree has `2**times` leaves, through shared lists."""
    value = [1]
    for _ in range(times):
        value = [value, value]
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    "hostile",
    [
        doubling_pickle(60),
        b"\x80\x02]q\x00h\x00a.",
        b"\x80\x02})" + b"\x85" * 200_000 + b"K\x01s.",
        b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\x7f.",
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n)R.",
        b"\x80\x02\x82\x01.",
        pickle.dumps({("x" * 100_000,) * 3000: 1}, 2),
        b"\x80\x02}(" + b"".join(b"L%dL\nN" % (n * (2**61 - 1)) for n in range(40_000)) + b"u.",
    ],
    ids=[
        "doubling",
        "cycle",
        "deep key",
        "long bytes",
        "no arguments",
        "extension",
        "long key",
        "equal hashes",
    ],
)
def test_hostile_pickles(hostile):
    with pytest.raises(aiotensor.FormatError):
        load(repacked(torch_saved({}), data_pkl=hostile))


def test_a_small_file_cannot_cause_large_allocations_or_stray_reads():
    with pytest.raises(aiotensor.LimitError):
        load(repacked(torch_saved({}), zipfile.ZIP_DEFLATED, data_pkl=b"}" * (8 * MIB) + b"."))
    with pytest.raises(aiotensor.LimitError):
        load(torch_saved(torch.ones(1).expand(1 << 40)))
    with pytest.raises(aiotensor.FormatError, match="outside its storage"):
        load(torch_saved(torch.ones(77)[:70], False).replace(b"K\x46\x85", b"K\x4e\x85"))


async def test_a_sharded_folder_with_other_pickles_in_it(tmp_path):
    weight_map = {name: f"pytorch_model-0000{n}-of-00005.bin" for n, name in enumerate(model())}
    for name, file in weight_map.items():
        torch.save({name: model()[name]}, tmp_path / file)
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(await aiotensor.load(tmp_path), model())
    with pytest.raises(ValueError, match="only reads the format pytorch"):
        await aiotensor.save({}, tmp_path / "model.pt")
