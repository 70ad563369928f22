"""What a pruning save deletes, and what it must not: racing, killed, slow and distant writers."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp

import aiotensor
from aiotensor.api.client import locate
from aiotensor.drivers import liveness, retry
from aiotensor.drivers.redis.journal import Journal
from aiotensor.drivers.store import Store
from aiotensor.pipeline.save.leftovers import Leftovers
from harness.proxy import Proxy
from harness.stores import BUCKET
from tests.support import faulty_stores
from tests.support.compare import assert_same

PRUNING = {"max_shard_bytes": 16, "prune": True, "durable": False}


def state(version):
    return {name: torch.full((4,), float(version)) for name in "abc"}


@pytest.fixture
def written(monkeypatch):
    """The URLs of all the objects that this process has begun to write."""
    urls, write = set(), Store.write
    monkeypatch.setattr(
        Store, "write", lambda store, url, *a, **k: urls.add(url) or write(store, url, *a, **k)
    )
    return urls


async def count_stored(urls):
    count = 0
    async with locate(min(urls), None, None) as location:
        for url in urls:
            try:
                async with location.store.open(url):
                    count += 1
            except aiotensor.NotFoundError:
                pass
    return count


@asynccontextmanager
async def paused_save(monkeypatch, url, version, *, at):
    """Run a save that waits, until the block ends, before it writes a name that ends in `at`."""
    is_paused, may_go_on, write = asyncio.Event(), asyncio.Event(), Store.write

    async def pause_once(store, target, *args, **options):
        if target.endswith(at) and not is_paused.is_set():
            is_paused.set()
            await may_go_on.wait()
        await write(store, target, *args, **options)

    monkeypatch.setattr(Store, "write", pause_once)
    saving = asyncio.create_task(aiotensor.save(state(version), url, **PRUNING))
    await asyncio.wait_for(is_paused.wait(), 60)
    try:
        yield saving
    finally:
        may_go_on.set()
        await asyncio.wait([saving])


@pytest.mark.parametrize("at", ["3-of-00003.aiot", "model.aiot"])
@pytest.mark.parametrize("is_first", [True, False])
async def test_a_live_save_is_spared_and_the_loser_is_pruned(
    folder, written, monkeypatch, at, is_first
):
    url = f"{folder}/model.aiot"
    if not is_first:
        await aiotensor.save(state(0), url, **PRUNING)
    async with paused_save(monkeypatch, url, 1, at=at) as slow:
        monkeypatch.setattr(liveness, "LEASE_SECONDS", -1)  # no matter, for a process that runs
        await aiotensor.save(state(2), url, **PRUNING)
        assert_same(await aiotensor.load(url), state(2))
    slow.result()
    assert_same(await aiotensor.load(url), state(1))
    assert await count_stored(written) == 4


async def test_many_racing_saves(folder, written):
    url = f"{folder}/model.aiot"
    await asyncio.gather(*(aiotensor.save(state(n), url, **PRUNING) for n in range(4)))
    loaded = await aiotensor.load(url)
    assert_same(loaded, state(int(loaded["a"][0])))
    await aiotensor.save(state(9), url, **PRUNING)
    assert await count_stored(written) == 4


async def test_a_distant_writer_is_spared_for_its_lease(path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(
            liveness, "new_writer_id", lambda: f"{'0' * 12}-1-1-{os.urandom(6).hex()}"
        )
        async with paused_save(monkeypatch, path, 1, at="3-of-00003.aiot") as slow:
            while len(list(path.parent.glob("*-of-*"))) < 2:
                await asyncio.sleep(0.01)
            elsewhere.undo()
            await aiotensor.save(state(2), path, **PRUNING)
            assert len(list(path.parent.glob("*-of-*"))) == 5
            monkeypatch.setattr(liveness, "LEASE_SECONDS", -1)
            await aiotensor.save(state(3), path, **PRUNING)
            assert len(list(path.parent.iterdir())) == 4
            monkeypatch.setattr(liveness, "LEASE_SECONDS", 3600)
    with pytest.raises(aiotensor.TransportError, match="save again"):
        slow.result()
    assert_same(await aiotensor.load(path), state(3))
    assert len(list(path.parent.iterdir())) == 4


async def test_a_slow_writer_renews_its_record_and_its_temporary_file(path, monkeypatch):
    monkeypatch.setattr(liveness, "RENEW_SECONDS", 0.01)
    async with asyncio.timeout(60):
        async with aiotensor.create(path):
            [temporary] = path.parent.iterdir()
            os.utime(temporary, (0, 0))
            while not temporary.stat().st_mtime:
                await asyncio.sleep(0.01)
        async with paused_save(monkeypatch, path, 1, at="model.aiot"):
            [record] = path.parent.glob(".aiotensor-save-*")
            first = json.loads(record.read_bytes())["renewed"]
            while json.loads(record.read_bytes())["renewed"] == first:
                await asyncio.sleep(0.01)


def test_writers_in_another_process_are_spared_until_it_is_killed(tmp_path, minio, name):
    script = """
import asyncio, os, signal, sys, torch, aiotensor
async def main():
    halfway = [asyncio.Event() for _ in sys.argv[1:]]
    write = aiotensor.drivers.store.Store.write
    async def stall_in_the_last_shard(store, url, chunks, **options):
        async def stalling():
            async for chunk in chunks:
                yield chunk
            if "2-of-" in url:
                halfway.pop().set()
                await asyncio.Event().wait()
        await write(store, url, stalling(), **options)
    aiotensor.drivers.store.Store.write = stall_in_the_last_shard
    state = {"a": torch.ones(4), "b": torch.ones(3 << 20)}
    for url in sys.argv[1:]:
        event, options = halfway[-1], {"part_nbytes": 5 << 20} if "s3:" in url else {}
        tasks.append(asyncio.create_task(aiotensor.save(state, url, max_shard_bytes=16, storage_options=options)))
        await event.wait()
    os.kill(os.getpid(), signal.SIGSTOP)
tasks = []
asyncio.run(main())
"""  # noqa: E501
    (local := tmp_path / "local").mkdir()
    (bridged := tmp_path / "fsspec").mkdir()
    urls = [f"{local}/m.aiot", f"local://{bridged}/m.aiot", f"s3://{BUCKET}/{name}/m.aiot"]

    def prune_and_count():
        for url in urls:
            options = {"endpoint_url": minio.url} if "s3:" in url else {}
            aiotensor.sync.save(state(1), url, prune=True, storage_options=options)
        keys = minio.client.list_objects_v2(Bucket=BUCKET, Prefix=name)["KeyCount"]
        uploads = minio.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        upload_count = sum(upload["Key"].startswith(name) for upload in uploads)
        return len(os.listdir(local)), len(os.listdir(bridged)), keys + upload_count

    environment = os.environ | {"AWS_ENDPOINT_URL": minio.url}
    with subprocess.Popen([sys.executable, "-c", script, *urls], env=environment) as writer:
        try:
            assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
            assert prune_and_count() == (4, 4, 4)  # with a record, and each shard in some form
        finally:
            writer.send_signal(signal.SIGKILL)
    assert prune_and_count() == (1, 1, 1)


async def test_shards_that_no_record_lists_are_never_deleted(path):
    """They may belong to a renamed index, or to a name that gives the same stem."""
    await aiotensor.save(state(1), path, **PRUNING)
    best = path.rename(path.with_name("best.aiot"))
    await aiotensor.save(state(2), twin := path.with_name("model"), **PRUNING)
    for version in (3, 4):
        await aiotensor.save(state(version), path, **PRUNING)
    assert_same(await aiotensor.load(best), state(1))
    assert_same(await aiotensor.load(twin), state(2))


@pytest.mark.parametrize("is_killed", [True, False])
async def test_a_renamed_index_keeps_its_shards_though_a_record_lists_them(
    path, monkeypatch, is_killed
):
    async def fail(*_, **__):
        raise aiotensor.TransportError("the store is gone", retryable=True)

    await aiotensor.save(state(0), path, **PRUNING)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "delete", fail)
        if is_killed:
            patch.setattr(Leftovers, "leave", fail)
        await aiotensor.save(state(1), path, **PRUNING)
    assert list(path.parent.glob(".aiotensor-save-*"))
    best = path.rename(path.with_name("best.aiot"))
    for version in (2, 3):
        await aiotensor.save(state(version), path, **PRUNING)
    assert_same(await aiotensor.load(best), state(1))


async def test_a_record_that_cannot_be_deleted_gives_no_shards_to_prune(path, monkeypatch):
    async def refuse(*_):
        raise aiotensor.AccessError("access denied")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "delete", refuse)
        await aiotensor.save(state(1), path, max_shard_bytes=16)
        (kept := path.with_name("kept.aiot")).write_bytes(path.read_bytes())
        await aiotensor.save(state(2), path, max_shard_bytes=16)
    await aiotensor.save(state(3), path, **PRUNING)
    assert_same(await aiotensor.load(kept), state(1))
    assert not list(path.parent.glob(".aiotensor-save-*"))


async def test_a_late_index_that_was_sent_after_the_pruning_saves_commit(minio, name, monkeypatch):
    """The index names the pruning save's as the one to replace, so the store accepts it."""
    prune = Leftovers.prune
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)

    async def fail_another_save_first(leftovers, *args, **options):
        saving = aiotensor.save(state(2), url, max_shard_bytes=16, **access)
        await store.run(saving, faulty_stores.Fault.LATE, position)
        return await prune(leftovers, *args, **options)

    monkeypatch.setattr(Leftovers, "prune", fail_another_save_first)
    with Proxy(minio.port) as proxy:
        store = faulty_stores.S3(minio, proxy, name)
        async with aiotensor.Client() as client:
            access = {"client": client, "storage_options": store.options | {"retries": 0}}
            for position in itertools.count():
                url = f"{store.folder}/{position}.aiot"
                await aiotensor.save(state(1), url, max_shard_bytes=16, **access)
                await aiotensor.save(state(1), url, **PRUNING, **access)
                store.apply_held()
                loaded = await aiotensor.load(url, **access)
                assert_same(loaded, state(int(loaded["a"][0])))
                if not store.has_fired:
                    break
    assert position > 3


async def test_a_record_cannot_name_files_outside_its_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    (outside := tmp_path / "outside").touch()
    async with paused_save(monkeypatch, path := folder / "model.aiot", 1, at="model.aiot"):
        [record] = folder.glob(".aiotensor-save-*")
        fields = json.loads(record.read_bytes()) | {"has_ended": True, "written": ["../outside"]}
        record.with_name(f"{record.name}0").write_text(json.dumps(fields))
    await aiotensor.save(state(2), path, **PRUNING)
    assert outside.exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_shard_of_a_distributed_save_that_never_commits(path, monkeypatch):
    def save():
        writer = aiotensor.distributed.StorageWriter(path, prune=True)
        dcp.save(state(1), storage_writer=writer, no_dist=True)

    with monkeypatch.context() as patch:
        patch.setattr(aiotensor.distributed.StorageWriter, "finish", lambda *_, **__: None)
        save()
    [record] = path.parent.glob(".aiotensor-save-*")
    liveness.mark_ended(json.loads(record.read_bytes())["writer"])
    save()
    assert len(list(path.parent.iterdir())) == 2


async def test_a_save_to_any_name_expires_what_a_killed_cluster_writer_left(
    redis_cluster, name, monkeypatch
):
    async def die(*_):
        raise aiotensor.TransportError("the writer is gone")

    client, url = redis_cluster.client, f"{redis_cluster.url}/{name}"
    await aiotensor.save(state(1), url)
    [old_chunk] = client.scan_iter(f"aiotensor:{name}:*")
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "sweep", die)
        await aiotensor.save(state(2), url, storage_options={"lease": 2})
    assert client.pttl(old_chunk) == -1
    async with asyncio.timeout(60):
        while client.pttl(old_chunk) == -1:
            await asyncio.sleep(0.2)
            await aiotensor.save({}, f"{url}-other")
    assert_same(await aiotensor.load(url), state(2))


@pytest.mark.parametrize(
    ("status", "code"),
    [(501, "NotImplemented"), (403, "AccessDenied"), (412, "PreconditionFailed")],
)
async def test_an_s3_store_that_refuses_conditions_still_takes_an_index(minio, name, status, code):
    def refuse_conditions(link, data):
        head = data[:4096].lower()
        is_conditional = head.startswith(b"put ") and b"\nif-" in head
        return link.answer(status, code) if is_conditional else data

    with Proxy(minio.port) as proxy:
        proxy.on_request = refuse_conditions
        url, options = f"s3://{BUCKET}/{name}/m.aiot", {"endpoint_url": f"http://{proxy.address}"}
        for version in (1, 2):
            await aiotensor.save(state(version), url, storage_options=options, **PRUNING)
            assert_same(await aiotensor.load(url, storage_options=options), state(version))


@pytest.mark.parametrize("suffix", ["aiot", "safetensors", "onnx"])
async def test_a_load_that_races_a_pruning_save(folder, monkeypatch, suffix):
    url, real_open, saves = f"{folder}/model.{suffix}", Store.open, []
    options = {"prune": True} if suffix == "onnx" else PRUNING
    await aiotensor.save(state(1), url, **options)

    @asynccontextmanager
    async def save_before_a_shard_opens(store, target):
        if target.rpartition("/")[2].startswith("model-"):
            saves[:] = saves or [asyncio.create_task(aiotensor.save(state(2), url, **options))]
            await asyncio.shield(saves[0])
        async with real_open(store, target) as reader:
            yield reader

    monkeypatch.setattr(Store, "open", save_before_a_shard_opens)
    with pytest.raises(aiotensor.SourceChangedError):
        await aiotensor.load(url)


async def test_a_load_while_shards_become_one_file(tmp_path, monkeypatch):
    path, real_open = tmp_path / "model.safetensors", Store.open
    await aiotensor.save(state(1), path, **PRUNING)

    @asynccontextmanager
    async def save_before_the_index_opens(store, target):
        if target.endswith(".json"):
            monkeypatch.undo()
            await aiotensor.save(state(2), path, prune=True)
        async with real_open(store, target) as reader:
            yield reader

    monkeypatch.setattr(Store, "open", save_before_the_index_opens)
    assert_same(await aiotensor.load(path), state(2))
