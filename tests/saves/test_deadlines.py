"""A cancelled call returns although its store is frozen or dead.

The store never answers and the `timeout` option is a day, so a call that waits for it hangs.
"""

import asyncio
import re
import threading
from contextlib import ExitStack

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from redis.asyncio.connection import AbstractConnection

import aiotensor
from aiotensor.drivers import commit, retry
from aiotensor.drivers.redis import server
from harness.proxy import Proxy
from harness.stores import BUCKET
from tests.support.compare import assert_same

STATE = {"small": torch.ones(4), "large": torch.ones(3 << 20)}
PATIENT = {"timeout": 86_400, "retries": 1000}
SHARDED = {"max_shard_bytes": 16, "prune": True}


def test_the_deadlines_add_up_to_less_than_the_promise():
    waits = commit.REPLY_SECONDS + commit.DRIVER_CLEAN_UP_SECONDS + commit.SAVE_CLEAN_UP_SECONDS
    assert waits + server._CLOSE_SECONDS <= 4


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    monkeypatch.setattr(commit, "PATIENCE_SECONDS", 86_400)


async def cancel_when(has_stopped, call):
    task = asyncio.create_task(call)
    assert await asyncio.to_thread(has_stopped.wait, 60)
    task.cancel()
    await asyncio.wait([task], timeout=60)
    assert task.cancelled()


async def stop_and_cancel(proxy, needle, how, call):
    """From the first request that has `needle`, freeze or cut every connection."""
    has_stopped = threading.Event()

    def hook(link, data):
        if re.search(needle, data[:4096], re.DOTALL):
            has_stopped.set()
        return getattr(link, how)() if has_stopped.is_set() else data

    proxy.on_request = hook
    await cancel_when(has_stopped, call)


S3_STEPS = [
    b"PUT .*-save-",
    rb"\?uploads",
    b"partNumber=2",
    b"<Complete",
    rb"PUT \S*/m.aiot",
    b"DELETE",
]
REDIS_STEPS = [b"HELLO", b":saves", rb"\nSET\r", rb"\nEVAL\r.*-of-", rb"\nEVAL\r.*/m.aiot\r"]


@pytest.mark.parametrize("how", ["stall", "cut"])
@pytest.mark.parametrize("kind", ["s3", "redis", "redis-py"])
async def test_a_cancel_at_each_stage(request, name, kind, how, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.5)
    is_s3 = kind == "s3"
    store = request.getfixturevalue("minio" if is_s3 else "redis_server")

    async def trial(number, needle, proxy, is_save):
        host = f"s3://{BUCKET}" if is_s3 else f"redis://{proxy.address}"
        url, options = f"{host}/{name}/{number}/m.aiot", {"in_place": kind != "redis-py"}
        if is_s3:
            options |= {"endpoint_url": f"http://{proxy.address}", "part_nbytes": 5 << 20}
        await aiotensor.save(STATE, url, storage_options=options, **SHARDED)
        if is_save:
            call = aiotensor.save(STATE, url, storage_options=options | PATIENT, **SHARDED)
        else:
            call = aiotensor.load(url, storage_options=options | PATIENT)
        await stop_and_cancel(proxy, needle, how, call)
        proxy.on_request = lambda link, data: data
        assert_same(await aiotensor.load(url, storage_options=options), STATE)

    steps = [(needle, True) for needle in (S3_STEPS if is_s3 else REDIS_STEPS)]
    steps += [(b".", False), (b"2-of-", False)]
    with ExitStack() as proxies:
        await asyncio.gather(
            *(
                trial(number, needle, proxies.enter_context(Proxy(store.port)), is_save)
                for number, (needle, is_save) in enumerate(steps)
            )
        )


async def test_a_cancel_that_redis_py_loses(redis_server, name, monkeypatch):
    has_sent = threading.Event()

    async def lose_one_cancel(*args, **options):
        has_sent.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    monkeypatch.setattr(AbstractConnection, "read_response", lose_one_cancel)
    await cancel_when(has_sent, aiotensor.load(f"{redis_server.url}/{name}"))


@pytest.mark.parametrize("method", ["cat_file", "mv"])
async def test_a_frozen_fsspec_call_is_left_behind(path, monkeypatch, method):
    await aiotensor.save(STATE, url := f"local://{path}")
    is_frozen, thawed, real = threading.Event(), threading.Event(), getattr(LocalFileSystem, method)

    def freeze(*args, **options):
        is_frozen.set()
        thawed.wait()
        return real(*args, **options)

    monkeypatch.setattr(LocalFileSystem, method, freeze)
    try:
        await cancel_when(
            is_frozen, aiotensor.save(STATE, url) if method == "mv" else aiotensor.load(url)
        )
    finally:
        thawed.set()
    for thread in threading.enumerate():
        if thread.name == "aiotensor-fsspec":
            thread.join()
    assert_same(await aiotensor.load(url), STATE)
    assert list(path.parent.iterdir()) == [path]
