"""Sharded checkpoints: concurrent writes, opening only what is wanted, and the limit on files."""

import asyncio
import json
import os
import re
import resource
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp

import aiotensor
from aiotensor.core import descriptors
from aiotensor.core.tasks import cancel_and_wait
from aiotensor.drivers.store import Store
from aiotensor.format.checksums import BLAKE3
from aiotensor.format.encoding import WriteSettings
from aiotensor.format.manifest import TensorEntry
from aiotensor.format.native.layout import ShardRecord, TileRecord
from aiotensor.format.native.writer import NativeEncoder
from aiotensor.pipeline import resources
from aiotensor.pipeline.load.session import ContentId, is_one_version
from aiotensor.pipeline.save import blocks, commit
from harness import stores
from tests.support.compare import assert_same

SUFFIXES = ["aiot", "safetensors"]
ONE_EACH = {"max_shard_bytes": 16, "durable": False}


def layers(count=6, value=0):
    return {f"layer{n}.weight": torch.full((4,), float(value + n)) for n in range(count)}


@pytest.fixture
def shard_opens(monkeypatch):
    """Count how often each shard is opened, by its number, which starts at 1."""
    opens, real_open = Counter(), Store.open

    def counting_open(store, url):
        if match := re.search(r"-(\d+)-of-", url):
            opens[int(match[1])] += 1
        return real_open(store, url)

    monkeypatch.setattr(Store, "open", counting_open)
    return opens


@contextmanager
def few_open_files():
    """Lower `ulimit -n` for the block, and yield the new limit."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * len(os.listdir("/dev/fd")) + 80
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield limit
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_shards_are_written_and_pruned_concurrently(store):
    url, progress = "test://a/model.aiot", []
    await aiotensor.save(layers(), url, **ONE_EACH)
    old_index, all_six = store.objects[url], asyncio.Barrier(6)
    real_write = store.write

    async def write(target, chunks, **options):
        if target != url:
            await all_six.wait()
        await real_write(target, chunks, **options)
        assert target == url or store.objects[url] == old_index

    async def delete(target):
        await all_six.wait()
        del store.objects[target]

    store.write, store.delete = write, delete
    async with asyncio.timeout(60):
        await aiotensor.save(
            layers(value=1), url, prune=True, progress=lambda *p: progress.append(p), **ONE_EACH
        )
    assert len(store.objects) == 7 and progress == [(done, 96) for done in range(0, 97, 16)]
    assert_same(await aiotensor.load(url), layers(value=1))


async def test_a_cancelled_save_deletes_every_shard_that_it_began(store):
    all_stored, real_write = asyncio.Barrier(7), store.write

    async def write_and_stall(url, chunks, **options):
        await real_write(url, chunks, **options)
        await all_stored.wait()
        await asyncio.Event().wait()

    async def delete(url):
        del store.objects[url]

    store.write, store.delete = write_and_stall, delete
    saving = asyncio.create_task(aiotensor.save(layers(), "test://a/model.aiot", **ONE_EACH))
    await asyncio.wait_for(all_stored.wait(), 60)
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert not store.objects


@pytest.mark.parametrize("suffix", SUFFIXES)
async def test_only_the_wanted_shards_are_opened(tmp_path, shard_opens, suffix):
    path, state = tmp_path / f"model.{suffix}", layers()
    await aiotensor.save(state, path, **ONE_EACH)
    name = "layer2.weight"
    for select in (name, "*2.w*", iter([name]), re.compile(".*2.*"), lambda n: n == name):
        assert_same(await aiotensor.load(path, select=select), {name: state[name]})
        assert shard_opens == {3: 1}
        shard_opens.clear()
    module = torch.nn.LayerNorm(4, bias=False)
    await aiotensor.load_into(module, path, root="layer4", verify="required")
    assert module.weight.tolist() == [4] * 4 and shard_opens == {5: 1}
    assert await aiotensor.load(path, select=[]) == {}
    with pytest.raises(ValueError, match=r"did you mean 'layer2\.weight'"):
        await aiotensor.load(path, select="layer2.weigh")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("suffix", "opens_to_list"), [("aiot", 0), ("safetensors", 6)])
def test_a_storage_reader_opens_its_own_shards(tmp_path, shard_opens, suffix, opens_to_list):
    path, state = tmp_path / f"model.{suffix}", {"layer2.weight": torch.zeros(4)}
    aiotensor.sync.save(layers(), path, **ONE_EACH)
    dcp.load(state, storage_reader=aiotensor.distributed.StorageReader(path), no_dist=True)
    assert state["layer2.weight"].tolist() == [2] * 4
    assert shard_opens.total() == opens_to_list + 1


def test_ranks_must_agree_on_the_shards_that_both_opened():
    def identity(*files):
        return ContentId("index", True, files)

    assert is_one_version([identity(("a", 1, "v1")), identity(("a", 1, "v1"), ("b", 1, "v1"))])
    assert not is_one_version([identity(("a", 1, "v1")), identity(("a", 1, "v2"))])


async def test_a_glob_finds_tensors_in_a_subtree_of_a_pytorch_shard(tmp_path):
    torch.save({"a.w": torch.ones(1)}, tmp_path / "1.bin")
    torch.save({"b": {"w": torch.ones(1)}}, tmp_path / "2.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a.w": "1.bin", "b": "2.bin"}}))
    for select in ("*.w", ["a.w", "b.w"], lambda name: name.endswith(".w")):
        assert list(await aiotensor.load(index, select=select)) == ["a.w", "b.w"]


async def test_get_opens_a_shard_once_and_notices_pruning(minio, name, monkeypatch, shard_opens):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    url = f"s3://{stores.BUCKET}/{name}/model.aiot"
    await aiotensor.save(layers(), url, **ONE_EACH)
    async with aiotensor.open(url) as checkpoint:
        assert checkpoint.tensors["layer5.weight"].shape == (4,) and not shard_opens
        await asyncio.gather(*(checkpoint.get("layer1.weight") for _ in range(3)))
        assert shard_opens == {2: 1}
        await aiotensor.save(layers(value=1), url, prune=True, **ONE_EACH)
        with pytest.raises(aiotensor.SourceChangedError):
            await checkpoint.get("layer2.weight")


async def save_tiles(path, whole, boxes, **options):
    """Save each (top, bottom, left, right) of `whole` as a shard, and write a BLAKE3 index."""
    shards, tiles = [], []
    for number, (top, bottom, left, right) in enumerate(boxes):
        file = path.with_name(f"tile-{number + 1}-of-{len(boxes)}.aiot")
        receipt = await aiotensor.save({"t": whole[top:bottom, left:right]}, file, **options)
        shards.append(ShardRecord(file.name, receipt.digest, None))
        tiles.append(TileRecord(number, "t", (top, left)))
    entry = TensorEntry("float32", tuple(whole.shape), whole.nbytes)
    settings = WriteSettings(path.name, {}, algorithm=BLAKE3)
    index = NativeEncoder.of({"w": entry}, settings, shards, {entry: tiles})
    path.write_bytes(index.head(b"") + index.tail(b"", b""))
    return index.digest


async def test_tiles(path, shard_opens):
    whole, rows = torch.arange(16.0).view(4, 4), [(0, 1, 0, 4), (1, 4, 0, 4)]
    digest = await save_tiles(path, whole, rows, checksum="blake3")
    loaded = await aiotensor.load(path, slices={"w": slice(2, 4)}, expect=digest)
    assert_same(loaded, {"w": whole[2:]})
    assert shard_opens == {2: 1}

    digest = await save_tiles(path, whole, rows, checksum="xxh3")
    with pytest.raises(aiotensor.IntegrityError, match="blake3"):
        await aiotensor.load(path, expect=digest)

    await save_tiles(path, whole, [(0, 2, 0, 4), (2, 4, 0, 1), (2, 4, 1, 4)])  # not a grid
    assert_same(await aiotensor.load(path), {"w": whole})

    await save_tiles(path, whole, [(0, 1, 0, 4), (2, 4, 0, 4)])
    with pytest.raises(aiotensor.FormatError, match="leave a gap"):
        await aiotensor.load(path)


async def test_more_shards_than_open_files(path, web, tmp_path):
    with few_open_files() as limit:
        state = layers(limit + 1)
        await aiotensor.save(state, path, **ONE_EACH)
        assert_same(await aiotensor.load(path), state)
        assert_same(await aiotensor.load(path, mmap=True), state)
        web.files = {f"/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
        async with aiotensor.Client(cache_dir=tmp_path / "cache") as client:
            assert_same(await aiotensor.load(f"{web.url}/{path.name}", client=client), state)
        async with aiotensor.open(path) as checkpoint:
            await aiotensor.save({}, path, prune=True)
            assert_same(await checkpoint.get("layer0.weight"), state["layer0.weight"])
            with pytest.raises(aiotensor.SourceChangedError, match="-of-"):
                await checkpoint.get(f"layer{limit}.weight")


async def test_reopened_shards_outlast_a_change_of_directory_or_link(tmp_path, monkeypatch):
    (tmp_path / "step1").mkdir()
    (tmp_path / "latest").symlink_to("step1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(descriptors, "take_slot", lambda holder: False)
    await aiotensor.save(layers(), "latest/model.aiot", **ONE_EACH)
    async with aiotensor.open("latest/model.aiot") as checkpoint:
        monkeypatch.chdir("step1")
        (tmp_path / "latest").unlink()
        assert_same({name: tensor async for name, tensor in checkpoint.stream()}, layers())


async def test_stalled_shards_leave_half_of_the_budget_for_others(store, monkeypatch):
    monkeypatch.setattr(resources, "available_cores", lambda: 2)
    monkeypatch.setattr(commit, "BLOCK_NBYTES", 1 << 20)
    monkeypatch.setattr(blocks, "BLOCK_NBYTES", 1 << 20)
    state = {f"w{n}": torch.zeros(1).expand(4 << 20) for n in range(4)}
    all_stalled = asyncio.Barrier(5)

    async def stall_after_the_head(number):
        if number:
            await all_stalled.wait()
            await asyncio.Event().wait()

    store.before_chunk = stall_after_the_head
    async with aiotensor.Client(max_inflight_bytes=32 << 20) as client:
        url = "test://a/model.aiot"
        saving = asyncio.create_task(aiotensor.save(state, url, client=client, **ONE_EACH))
        try:
            await asyncio.wait_for(all_stalled.wait(), 10)
            assert client._resources.budget._semaphore.taken <= 16 << 20
        finally:
            await cancel_and_wait([saving])
