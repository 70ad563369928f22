"""The other ways of writing a checkpoint: `create`, shards, `start_save` and `convert`."""

import asyncio
import io
import json
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor.format.native.sharded import fills
from aiotensor.tensors import ops
from tests import golden
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, flipped, model

URL = "test://model"
KEY = bytes(range(32))


@pytest.mark.parametrize("key", [None, KEY])
async def test_a_tensor_may_be_changed_once_it_is_written(folder, key):
    state = model() | {"none": torch.empty(0), "config": {"layers": 2}}
    async with aiotensor.create(url := f"{folder}/model", key=key, metadata={"a": "b"}) as writer:
        for name, value in state.items():
            copy = value.clone() if torch.is_tensor(value) else value
            await writer.write(name, copy)
            if torch.is_tensor(copy):
                copy.zero_()
        for name, value in [("bias", torch.ones(1)), ("sparse", torch.ones(1).to_sparse())]:
            with pytest.raises((TypeError, ValueError), match=name):
                await writer.write(name, value)
    assert_same(await aiotensor.load(url, key=key), state)
    async with aiotensor.open(url, key=key) as checkpoint:
        assert (checkpoint.digest, checkpoint.metadata) == (writer.receipt.digest, {"a": "b"})


def test_the_blocking_writer_produces_the_bytes_of_a_save():
    with aiotensor.sync.create(buffer := io.BytesIO()) as writer:
        for name, tensor in model().items():
            writer.write(name, tensor)
    assert buffer.getvalue() == saved(model())


async def test_a_writer_that_fails_or_is_cancelled_publishes_nothing(store, path):
    await aiotensor.save({"old": 1}, path)
    with pytest.raises(ZeroDivisionError):
        async with aiotensor.create(path) as writer:
            await writer.write("a", torch.ones(1))
            raise ZeroDivisionError
    with pytest.raises(aiotensor.AlreadyExistsError):
        async with aiotensor.create(path, overwrite=False):
            pytest.fail("it should be refused at once")
    assert list(path.parent.iterdir()) == [path] and await aiotensor.load(path) == {"old": 1}
    store.before_chunk = lambda number: asyncio.sleep(3600 * number)
    with pytest.raises(ValueError, match="nothing was published"):
        async with aiotensor.create(URL) as writer:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(writer.write("a", torch.ones(1)), 0.1)
    assert not store.objects


async def test_streaming_into_several_writers_of_one_small_client(folder, store):
    await aiotensor.save(blocks(12), URL)
    async with (
        aiotensor.Client(max_inflight_bytes=2 * MIB) as client,
        aiotensor.open(URL, client=client) as checkpoint,
        aiotensor.create(f"{folder}/a", client=client) as first,
        aiotensor.create(f"{folder}/b", client=client) as second,
    ):
        async for name, tensor in checkpoint.stream():
            await asyncio.gather(first.write(name, tensor), second.write(name, tensor))
    assert_same(await aiotensor.load(f"{folder}/b"), blocks(12))


@pytest.mark.parametrize("suffix", ["aiot", "safetensors"])
async def test_a_reader_never_mixes_two_sharded_saves(folder, suffix):
    url, options = f"{folder}/model.{suffix}", {"max_shard_bytes": 2 * MIB}
    await aiotensor.save(model(0), url, **options)

    def look(done, total):
        assert_same(
            aiotensor.sync.load(url, select="[nb]*"), {n: model(0)[n] for n in ("norm", "bias")}
        )

    receipt = await aiotensor.save(model(1), url, progress=look, prune=True, **options)
    for spelling in (url, receipt.url, f"{folder}/"):
        assert_same(await aiotensor.load(spelling, verify="required"), model(1))


async def test_native_shards_keep_trees_ties_keys_and_digests(path):
    options = {"max_shard_bytes": 1000, "checksum": "blake3", "metadata": {"a": "b"}}
    receipt = await aiotensor.save(golden.checkpoint(), path, key=KEY, **options)
    shards = {file: file.read_bytes() for file in path.parent.glob("*-of-*")}
    assert len(shards) == 3 and receipt.nbytes == sum(
        f.stat().st_size for f in path.parent.iterdir()
    )
    await aiotensor.rekey(path, key=KEY, new_key=bytes(32))
    assert all(file.read_bytes() == content for file, content in shards.items())
    loaded = await aiotensor.load(path, key=bytes(32), expect=receipt.digest)
    assert_same(loaded, golden.checkpoint())
    assert loaded["model"]["head"] is loaded["model"]["embed"]
    assert_same(await aiotensor.load(golden.FOLDER / "v1_shards", key=KEY), golden.checkpoint())


async def test_a_shard_of_another_save_is_noticed(path):
    await aiotensor.save(blocks(2, 8), path, max_shard_bytes=8)
    first, _ = sorted(path.parent.glob("*-of-*"))
    first.write_bytes(saved({"block.0": torch.zeros(8, dtype=torch.uint8)}))
    with pytest.raises(aiotensor.IntegrityError, match=first.name):
        await aiotensor.load(path)


@pytest.mark.parametrize("suffix", [".aiot", ".safetensors"])
async def test_pruning_and_failing_leave_only_what_is_needed(tmp_path, suffix):
    def names():
        return {file.name for file in tmp_path.iterdir()}

    def fail(done, total):
        if done > 8:
            raise ZeroDivisionError

    path = tmp_path / f"model{suffix}"
    await aiotensor.save(blocks(3, 8), path, max_shard_bytes=8)
    first = names()
    with pytest.raises(ZeroDivisionError):
        await aiotensor.save(blocks(3, 8), path, max_shard_bytes=8, progress=fail, prune=True)
    with pytest.raises(aiotensor.AlreadyExistsError):
        await aiotensor.save(blocks(3, 8), path, max_shard_bytes=8, overwrite=False)
    assert names() == first
    await aiotensor.save(blocks(2, 8), path, max_shard_bytes=8, prune=True)
    assert len(names()) == 3 and len(names() & first) == 1
    await aiotensor.save(blocks(1, 8), path, prune=True)
    assert names() == {path.name}


async def test_safetensors_shards_follow_the_hub_convention(tmp_path):
    await aiotensor.save({}, path := tmp_path / "model.safetensors")
    with pytest.raises(aiotensor.AlreadyExistsError, match="prune=True"):
        await aiotensor.save(model(), path, max_shard_bytes=MIB)
    await aiotensor.save(model(), path, max_shard_bytes=MIB, prune=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in model().values())
    found = {
        n: safetensors.torch.load_file(tmp_path / f)[n] for n, f in index["weight_map"].items()
    }
    assert_same(found, model())


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=1, max_size=3), st.booleans())
def test_tiles_must_cover_their_tensor_once(strided_slices, complete):
    counts = torch.zeros(6, 6, dtype=torch.int64)
    for row, column, height, width in strided_slices:
        counts[row : row + height, column : column + width] += 1
    holes = [(*place, 1, 1) for place in (counts == 0).nonzero().tolist()] if complete else []
    tiles = [(box[:2], box[2:]) for box in strided_slices + holes]
    assert fills((6, 6), tiles) == bool(counts.max() <= 1 and (complete or counts.min() == 1))


async def test_a_step_right_after_start_save(store):
    state, go_on = model() | {"steps": [1]}, asyncio.Event()
    store.before_chunk = lambda _: go_on.wait()
    pending = await aiotensor.start_save(state, URL)
    state["steps"].append(2)
    dropped = weakref.ref(state["norm"])
    del state["norm"]
    state["embed"].zero_()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pending.wait(), 0.05)
    assert not pending.done() and dropped() is None
    go_on.set()
    assert (await pending.wait()).nbytes == len(store.objects[URL])
    assert_same(await aiotensor.load(URL), model() | {"steps": [1]})


def test_a_background_save_that_fails_or_is_cancelled(store, path):
    with pytest.raises(TypeError, match="'a'"):
        aiotensor.sync.start_save({"a": object()}, path)
    path.touch()
    with pytest.raises(aiotensor.NotFoundError):
        aiotensor.sync.start_save({}, path / "below").wait()
    store.before_chunk = lambda _: asyncio.sleep(3600)
    pending = aiotensor.sync.start_save({}, URL)
    pending.cancel()
    assert pending.done() and not store.objects


def test_the_interpreter_waits_for_a_background_save(path):
    script = (
        "import sys, torch, aiotensor; aiotensor.sync.start_save(torch.ones(30 << 20), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert aiotensor.sync.verify(path).checked == [""]


async def test_a_storage_that_shrinks_is_not_read_past(store):
    (small := torch.ones(1000)).untyped_storage().resize_(16)
    with pytest.raises(TypeError, match="shrunk"):
        await aiotensor.save({"w": small}, URL)
    tensor = torch.ones(MIB)

    async def free(number):
        tensor.untyped_storage().resize_(0)

    store.before_chunk = free
    with pytest.raises(aiotensor.SourceChangedError):
        await aiotensor.save({"w": tensor}, URL)


async def test_a_stalled_save_leaves_room_for_others(store, path):
    await aiotensor.save(blocks(1), path)
    store.before_chunk = lambda number: asyncio.sleep(3600 * number)
    async with aiotensor.Client(max_inflight_bytes=4 * MIB) as client:
        stalled = await aiotensor.start_save(blocks(16), URL, client=client)
        await asyncio.sleep(0.1)
        assert_same(await aiotensor.load(path, client=client), blocks(1))
        await stalled.cancel()


async def test_converting_keeps_a_checkpoint_and_changes_its_key(folder, path):
    source = golden.FOLDER / "v1.aiot"
    await aiotensor.convert(source, url := f"{folder}/model", new_key=KEY, max_shard_bytes=1000)
    with pytest.raises(TypeError, match="new_key"):
        await aiotensor.convert(url, path, key=KEY)
    await aiotensor.convert(url, path, key=KEY, new_key=None)
    assert path.read_bytes() == source.read_bytes()


async def test_converting_with_options_onto_the_source_itself(path):
    tied = torch.rand(3)
    await aiotensor.save({"net": {"a": tied, "b": tied, "n": torch.tensor(1)}, "step": 1}, path)
    with pytest.raises(TypeError, match="'step'"):
        await aiotensor.convert(path, path.with_suffix(".safetensors"))
    await aiotensor.convert(
        path, path, root="net", rename=str.upper, dtype="float16", format="safetensors"
    )
    assert_same(
        await aiotensor.load(path), {"A": tied.half(), "B": tied.half(), "N": torch.tensor(1)}
    )


async def test_converting_holds_one_large_tensor_at_a_time(store, monkeypatch):
    state = blocks(4, 20 * MIB) | {"small": torch.ones(1)}
    await aiotensor.save(state, URL)
    alive, peak, empty = weakref.WeakSet(), [0], ops.empty_on_host

    def record(*args):
        alive.add(tensor := empty(*args))
        peak[0] = max(peak[0], sum(held.nbytes for held in list(alive)))
        return tensor

    monkeypatch.setattr(ops, "empty_on_host", record)
    async with aiotensor.Client(max_inflight_bytes=8 * MIB) as client:
        await aiotensor.convert(URL, "test://copy.safetensors", client=client)
    assert peak[0] <= 22 * MIB
    assert_same(await aiotensor.load("test://copy.safetensors"), state)


async def test_a_damaged_source_publishes_nothing(path):
    with pytest.raises(aiotensor.IntegrityError, match="file object"):
        await aiotensor.convert(io.BytesIO(flipped(saved(model()), 11 * MIB)), path)
    assert not list(path.parent.iterdir())


async def test_prune_spares_a_file_that_its_old_index_lists(tmp_path):
    await aiotensor.save({"w": torch.zeros(1)}, path := tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {"w": "model.safetensors"}}'
    )
    for prune in (False, True):
        await aiotensor.save({"w": torch.ones(1)}, path, prune=prune)
    assert list(tmp_path.iterdir()) == [path]


async def test_one_file_does_not_leave_a_stale_index_beside_it(tmp_path):
    await aiotensor.save(blocks(2, 8), path := tmp_path / "model.safetensors", max_shard_bytes=8)
    with pytest.raises(aiotensor.AlreadyExistsError, match="prune=True"):
        await aiotensor.save({}, path)


@pytest.mark.parametrize("in_background", [False, True])
async def test_a_save_casts_as_it_goes(path, small_chunks, in_background):
    tied = torch.randn(300, 7)
    state = {"a": tied, "b": tied, "t": tied.T, "ids": torch.arange(5), "scalar": torch.tensor(0.1)}
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in state.items()}
    async with aiotensor.Client(max_inflight_bytes=4096) as client:
        call = aiotensor.start_save if in_background else aiotensor.save
        result = await call(state, path, dtype=torch.bfloat16, client=client)
        if in_background:
            await result.wait()
    loaded = await aiotensor.load(path)
    assert_same(loaded, expected)
    assert loaded["a"] is loaded["b"] and tied.dtype == torch.float32
    await aiotensor.save(state, path, dtype=lambda name, _: "float64" if name == "b" else None)
    assert_same(await aiotensor.load(path), state | {"b": tied.double()})
