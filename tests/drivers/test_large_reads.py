"""Large reads of a local file are cut into steps, and bypass the page cache if uncached."""

import errno
import fcntl
import os

import pytest
import torch

import aiotensor
from aiotensor.drivers.file import direct_io
from aiotensor.format import checksums
from harness.models import as_module
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks, flipped, model, noise

KEY = bytes(32)


def evict(path):
    """Drop the file from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def direct_reads(monkeypatch, tmp_path):
    """A list that records the size of every read that bypasses the page cache."""
    if not direct_io.is_supported(tmp_path.stat()):
        pytest.skip("the temporary folder is not on a block device")
    sizes, preadv = [], os.preadv

    def record(fd, *args):
        nbytes = preadv(fd, *args)
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            sizes.append(nbytes)
        return nbytes

    monkeypatch.setattr(os, "preadv", record)
    return sizes


@pytest.mark.parametrize("name", ["model.aiot", "model.safetensors", "model.bpk"])
@pytest.mark.parametrize("dtype", [None, torch.float64])
async def test_an_uncached_file_is_read_directly(tmp_path, direct_reads, name, dtype):
    state, path = model() | {"odd": noise(40 * MIB + 1)}, tmp_path / name
    await aiotensor.save(state, path)
    expected = await aiotensor.load(path, dtype=dtype)
    assert not direct_reads
    evict(path)
    assert_same(await aiotensor.load(path, dtype=dtype), expected)
    assert sum(direct_reads) > 10 * MIB


async def test_direct_reads_can_be_turned_off(path, direct_reads):
    await aiotensor.save(state := blocks(1, 64 * MIB), path)
    evict(path)
    assert_same(await aiotensor.load(path, storage_options={"direct_io": False}), state)
    assert not direct_reads


async def test_a_file_that_is_read_again_gets_cached(path, direct_reads):
    await aiotensor.save(blocks(1, 64 * MIB), path)
    evict(path)
    await aiotensor.load(path)
    assert direct_reads
    direct_reads.clear()
    # A smaller budget moves the batch boundaries, and the marker pages must still be found.
    async with aiotensor.Client(max_inflight_bytes=32 * MIB) as client:
        assert_same(await aiotensor.load(path, client=client), blocks(1, 64 * MIB))
    assert not direct_reads


async def test_mapped_tensors_are_verified_through_the_page_cache(path, direct_reads):
    await aiotensor.save(blocks(1, 64 * MIB), path)
    evict(path)
    assert_same(await aiotensor.load(path, mmap=True), blocks(1, 64 * MIB))
    assert not direct_reads


@pytest.mark.parametrize("fault", ["no /proc", "refused", "short"])
async def test_direct_reads_fall_back(path, direct_reads, monkeypatch, fault):
    await aiotensor.save(blocks(1, 64 * MIB), path)
    evict(path)
    faults, open_fd, preadv = [], os.open, os.preadv

    def faulty_open(name, flags, *args):
        if flags & os.O_DIRECT and fault == "no /proc":
            faults.append(fault)
            raise FileNotFoundError
        return open_fd(name, flags, *args)

    def faulty_read(fd, views, *args):
        if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            return preadv(fd, views, *args)
        faults.append(fault)
        if fault == "refused":
            raise OSError(errno.EINVAL, "misaligned")
        return preadv(fd, [views[0][:4096]], *args)

    monkeypatch.setattr(os, "open", faulty_open)
    monkeypatch.setattr(os, "preadv", faulty_read)
    assert_same(await aiotensor.load(path, verify=False), blocks(1, 64 * MIB))
    assert faults


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("verify", [True, False])
async def test_large_tensors_whole_sliced_and_into_a_module(path, key, verify):
    state = {"a": noise(100), "b": noise((5 * 1024 + 1, 1025)), "c": noise(3 * MIB + 7, seed=1)}
    await aiotensor.save(state, path, key=key)
    options = {"key": key, "verify": verify}
    assert_same(await aiotensor.load(path, **options), state)
    rows = await aiotensor.load(path, select=["b"], slices={"b": slice(1000, 5000)}, **options)
    assert_same(rows["b"], state["b"][1000:5000])
    module = torch.nn.Module()
    for name, tensor in state.items():
        module.register_buffer(name, torch.zeros_like(tensor))
    await aiotensor.load_into(module, path, **options)
    assert_same(dict(module.named_buffers()), state)


@pytest.mark.parametrize("chunk_nbytes", [960, 64 * 1023, MIB])
@pytest.mark.parametrize("end", [3 * MIB, 16 * MIB - 12_000])
async def test_the_gap_between_two_slices_of_tied_tensors(path, monkeypatch, chunk_nbytes, end):
    monkeypatch.setattr(checksums, "CHUNK_NBYTES", chunk_nbytes)
    tensor = noise(20 * MIB)
    await aiotensor.save({"a": tensor, "b": tensor}, path)
    slices = {"a": slice(0, end), "b": slice(end + 17_000, None)}
    expected = {name: tensor[rows] for name, rows in slices.items()}
    assert_same(await aiotensor.load(path, slices=slices), expected)


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize("chunk", range(7))
async def test_a_damaged_chunk_never_reaches_a_module(path, key, chunk):
    await aiotensor.save({"weight": torch.ones(7 * MIB // 4)}, path, key=key)
    path.write_bytes(flipped(path.read_bytes(), chunk * MIB + MIB // 2))
    module = as_module({"weight": torch.zeros(7 * MIB // 4)})
    with pytest.raises(aiotensor.IntegrityError, match=f"chunk {chunk} "):
        await aiotensor.load_into(module, path, key=key)
    assert not module.weight.view(7, -1)[chunk].any()
    with pytest.raises(aiotensor.IntegrityError, match=f"chunk {chunk} "):
        await aiotensor.load(path, key=key)
