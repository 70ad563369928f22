"""Behaviour that every store shares, how drivers are found, and their optional members."""

import asyncio
import dataclasses
import json
import logging
import subprocess
import sys
import tarfile
import traceback
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from fsspec.registry import known_implementations

import aiotensor
from aiotensor.api.client import locate
from aiotensor.core.stats import Counters
from aiotensor.drivers.memory import MemorySource
from aiotensor.drivers.store import Store
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, PACKED, blocks, model, noise


async def test_a_round_trip_and_an_overwrite(folder):
    state = model() | {"packed": noise((3, 4), PACKED), "empty": torch.empty(3, 0)}
    url = f"{folder}/model.aiot"
    for expected in ({}, state):
        await aiotensor.save(expected, url)
        assert_same(await aiotensor.load(url), expected)
    with pytest.raises(aiotensor.AlreadyExistsError):
        await aiotensor.save({}, url, overwrite=False)


async def test_a_folder_of_shards(folder):
    await aiotensor.save({"a": torch.ones(1)}, f"{folder}/a 1.safetensors")
    index = json.dumps({"weight_map": {"a": "a 1.safetensors"}}).encode()

    async def chunks():
        yield memoryview(index)

    async with locate(f"{folder}/model.safetensors.index.json", None, None) as location:
        await location.store.write(location.url, chunks(), size=None, overwrite=True, durable=False)
    urls = [f"{folder}/"]
    if not folder.startswith("redis"):  # Redis recognizes a folder only by its trailing slash
        urls.append(folder)
    for url in urls:
        assert_same(await aiotensor.load(url), {"a": torch.ones(1)})


async def test_a_killed_save_leaves_the_old_object(folder):
    if folder.startswith("memory"):
        pytest.skip("a memory store is not shared with the child process")
    await aiotensor.save({"old": 1}, url := f"{folder}/model.aiot")
    script = (
        "import os, sys, torch, aiotensor\n"
        "die = lambda done, total: done == total and os.kill(os.getpid(), 9)\n"
        "aiotensor.sync.save(torch.ones(10 << 20), sys.argv[1], progress=die)"
    )
    assert subprocess.run([sys.executable, "-c", script, url]).returncode == -9
    assert await aiotensor.load(url) == {"old": 1}


async def test_many_loads_through_one_client(folder):
    await aiotensor.save(blocks(2), url := f"{folder}/adapter")
    async with aiotensor.Client(max_inflight_bytes=8 * MIB) as client:
        loaded = await asyncio.gather(*(aiotensor.load(url, client=client) for _ in range(100)))
    for state in loaded:
        assert_same(state, blocks(2))


async def test_a_small_load_is_not_starved_by_a_large_one(store):
    await aiotensor.save(blocks(100), "test://large")
    await aiotensor.save(blocks(1), "test://small")
    store.before_read = lambda *_: asyncio.sleep(0.005)
    started = asyncio.Event()
    async with aiotensor.Client(max_inflight_bytes=2 * MIB) as client:
        large = asyncio.create_task(
            aiotensor.load("test://large", client=client, progress=lambda *_: started.set())
        )
        await started.wait()
        await aiotensor.load("test://small", client=client)
        assert store.read_nbytes < 50 * MIB
        await large


async def test_stats_and_logs(web, caplog):
    web.files["/model"] = file = saved(model())
    web.handler = lambda request: (
        request.reply(503)
        if request.number == 2
        else request.serve(headers={"X-Cache": "MISS, Hit"})
    )
    caplog.set_level(logging.DEBUG, "aiotensor")
    url = web.url.replace("//", "//user:hunter2@")
    async with aiotensor.Client() as client:
        state = await aiotensor.load(f"{url}/model?signature=hunter2", client=client)
        await aiotensor.save(state, "memory://stats", client=client)
    stats = client.stats
    assert (stats.requests, stats.retries) == (len(web.log) + 1, 1)
    assert stats.cache_status == {"HIT": len(web.log) - 1}
    assert len(file) == stats.bytes_written <= stats.bytes_read <= len(file) + 2 * 65536
    assert all(stats.seconds[stage] > 0 for stage in ("fetch", "verify", "gather", "write"))
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["retries"] == 1
    assert f"{web.url}/model: the server answered 503" in caplog.text
    assert "hunter2" not in caplog.text


def test_the_stats_of_a_blocking_client(path):
    with aiotensor.sync.Client() as client:
        assert client.stats.bytes_written == 0
        receipt = aiotensor.sync.save(model(), path, client=client)
    assert client.stats.bytes_written == receipt.nbytes


@pytest.mark.parametrize("base", [object, aiotensor.Driver])
async def test_a_driver_with_only_open_gets_every_default(base):
    class OpenOnlyDriver(base):
        def open(self, url):
            if url != "minimal://folder/model.aiot":
                raise aiotensor.NotFoundError("no such object")
            return nullcontext(MemorySource(file))

    file = saved(model())
    aiotensor.register_driver("minimal", OpenOnlyDriver)
    assert_same(await aiotensor.load("minimal://folder/"), model())
    with pytest.raises(ValueError, match="only reads"):
        await aiotensor.save({}, "minimal://folder/model.aiot")
    store = Store(OpenOnlyDriver(), 0, Counters())
    assert (store.request_nbytes, store.concurrency) == (8 * MIB, 16)
    assert store.has_folders and not store.is_local and not store.can_delete
    assert [name for name in dir(aiotensor.Driver) if not name.startswith("_")] == ["open"]


async def test_optional_members_are_found_through_getattr(store):
    class Wrapper:
        def __getattr__(self, name):
            return getattr(store, name)

    aiotensor.register_driver("wrapped", Wrapper)
    await aiotensor.save(model(), "wrapped://model.aiot")
    assert store.closed == 1
    assert_same(await aiotensor.load("wrapped://model.aiot"), model())


async def test_a_driver_from_an_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[aiotensor.drivers]\nsqlite = examples.sqlite_driver:SqliteDriver\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = {"database": tmp_path / "weights.db"}
    await aiotensor.save(model(), "sqlite://model", storage_options=options)
    assert_same(await aiotensor.load("sqlite://model", storage_options=options), model())


@pytest.mark.parametrize(
    "url",
    [
        "http://user:hunter2@127.0.0.1:1/m",
        "http://user:ab/hunter2@127.0.0.1:1/m",
        "http://user:a?b#hunter2@127.0.0.1:1/m",
        "http://127.0.0.1:1?user=a@b&signature=hunter2",
        " http://127.0.0.1:1/m?signature=hunter2",
        Path("http://127.0.0.1:1/m?signature=hunter2"),
        "test://host/m?signature=hunter2",
    ],
)
async def test_no_secret_in_a_traceback(store, url):
    async def fail(url, *_, **__):
        raise OSError(f"cannot reach {url}")

    store.write = fail
    for call in (aiotensor.load, partial(aiotensor.save, {})):
        with pytest.raises((ValueError, aiotensor.AiotensorError)) as raised:
            await call(url, storage_options={"retries": 0})
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_reads_of_an_archive_do_not_take_each_others_bytes(path, tmp_path):
    await aiotensor.save(blocks(8, 8 * MIB), path)
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz", compresslevel=0) as bundle:
        bundle.add(path, "model.aiot")
    url = f"tar://model.aiot::file://{tmp_path}/bundle.tar.gz"
    assert_same(await aiotensor.load(url, verify=False), blocks(8, 8 * MIB))


async def test_schemes_of_fsspec(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr("weights/model.aiot", saved(model()))
    assert_same(await aiotensor.load(f"zip://weights::file://{tmp_path}/bundle.zip"), model())
    # An invented scheme, because the package for a real one such as gs:// may be installed.
    missing = {"class": "absentfs.AbsentFileSystem", "err": "Please install absentfs"}
    monkeypatch.setitem(known_implementations, "absent", missing)
    monkeypatch.setitem(sys.modules, "absentfs", None)  # importing it raises ImportError
    with pytest.raises(ImportError, match="Please install absentfs"):
        await aiotensor.load("absent://bucket/model.aiot")
    with pytest.raises(ValueError, match="no driver for nope://"):
        await aiotensor.load("nope://model.aiot")
