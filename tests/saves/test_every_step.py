"""Every kind of save on every store, with every fault at every step in turn.

Afterwards the old or the new checkpoint must load whole, a call that returned must have published,
and the next pruning save must leave only the files that it uses.
"""

import asyncio
import io
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
import torch

import aiotensor
from aiotensor.api.client import locate
from aiotensor.drivers import commit, retry
from harness import stores
from harness.proxy import Proxy
from harness.servers import free_ports
from tests.conftest import start_or_skip
from tests.support import faulty_stores
from tests.support.compare import assert_same
from tests.support.faulty_stores import Fault

KEYS = [bytes([n]) * 32 for n in range(2)]
SHARDED = {"max_shard_bytes": 16}


def state(version, numel=4):
    return {"a": torch.full((numel,), float(version)), "b": torch.full((4,), -float(version))}


async def save(url, new, **options):
    await aiotensor.save(new, url, **options)


async def start_save(url, new, **options):
    pending = await aiotensor.start_save(new, url, **options)
    try:
        await pending.wait()
    finally:
        await pending.cancel()


async def create(url, new, **options):
    async with aiotensor.create(url, **options) as writer:
        for name, tensor in new.items():
            await writer.write(name, tensor)


async def convert_in_place(url, new, *, storage_options, **options):
    stored = {"source_options": storage_options, "destination_options": storage_options}
    await aiotensor.convert(url, url, dtype="float64", **stored, **options)


async def rekey(url, new, **options):
    await aiotensor.rekey(url, key=KEYS[0], new_key=KEYS[1], **options)


@dataclass
class Kind:
    """A way of saving. `old` are the options of the checkpoint that it replaces, if any."""

    call: Callable = save
    options: dict = field(default_factory=dict)
    old: dict | None = field(default_factory=dict)
    suffix: str = "aiot"
    new: dict = field(default_factory=lambda: state(2))


KINDS = {
    "first": Kind(old=None),
    "replacing": Kind(),
    "multipart": Kind(new=state(2, 5 << 18)),
    "two-chunks": Kind(new=state(2, 1 << 18)),
    "exclusive": Kind(options={"overwrite": False}, old=None),
    "create": Kind(create),
    "start_save": Kind(start_save),
    "convert": Kind(convert_in_place, new={name: t.double() for name, t in state(1).items()}),
    "rekey": Kind(rekey, old={"key": KEYS[0]}, new=state(1)),
    "sharded": Kind(options=SHARDED | {"prune": True}, old=SHARDED),
    "sharded-exclusive": Kind(options=SHARDED | {"overwrite": False}, old=None),
    "shards-to-file": Kind(options={"prune": True}, old=SHARDED, suffix="safetensors"),
    "file-to-shards": Kind(options=SHARDED | {"prune": True}, suffix="safetensors"),
    "onnx": Kind(options={"prune": True}, suffix="onnx"),
}
STORES = ["file", "memory", "fsspec", "third-party", "s3", "redis", "cluster"]


def applies(store, kind):
    if kind == "multipart":
        return store == "s3"
    if kind == "two-chunks":
        return store in ("redis", "cluster")
    if store == "fsspec" and (kind == "rekey" or "exclusive" in kind):  # it refuses conditions
        return False
    if kind == "sharded-exclusive":  # to a driver, this is "sharded" and then "exclusive"
        return store in ("memory", "third-party", "s3")
    # The other formats differ from "sharded" only above the driver.
    return KINDS[kind].suffix == "aiot" or store in ("memory", "third-party")


def faults_for(store, kind):
    """Every save meets a cancellation, an error and a lost reply. Some meet the other faults."""
    lost = Fault.LATE if Fault.LATE in store.faults else Fault.LOST_REPLY
    faults = {Fault.CANCEL, Fault.ERROR, lost}
    if kind in ("replacing", "exclusive", "multipart") or store.is_fast:
        faults |= {Fault.OUTAGE, Fault.LOST_REPLY}
    if kind in ("sharded", "onnx") and not isinstance(store, faulty_stores.Redis):
        faults |= {Fault.OUTAGE, Fault.LOST_REPLY, Fault.OVERTAKEN}
    return [fault for fault in store.faults if fault in faults]


CASES = [case for case in itertools.product(STORES, KINDS) if applies(*case)]


@pytest.fixture(scope="module")
def own_redis(tmp_path_factory):
    yield from start_or_skip(stores.redis_server(tmp_path_factory.mktemp("redis")))


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    [bus_port] = free_ports(1)
    arguments = f"--cluster-enabled yes --cluster-port {bus_port} --cluster-announce-ip 127.0.0.1"
    for node in start_or_skip(
        stores.redis_server(tmp_path_factory.mktemp("node"), *arguments.split())
    ):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        while node.client.cluster("INFO")["cluster_state"] != "ok":
            time.sleep(0.05)
        yield node


@pytest.fixture
def faulty(request, tmp_path, name, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    if request.param in ("s3", "redis", "cluster"):
        monkeypatch.setattr(commit, "REPLY_SECONDS", 0.01)  # the held request never replies
        fixture = {"s3": "minio", "redis": "own_redis", "cluster": "own_cluster"}[request.param]
        server = request.getfixturevalue(fixture)
        with Proxy(server.port) as proxy:
            is_s3 = request.param == "s3"
            yield (
                faulty_stores.S3(server, proxy, name)
                if is_s3
                else faulty_stores.Redis(server, proxy)
            )
    elif request.param == "file":
        yield faulty_stores.Files(tmp_path, monkeypatch)
    elif request.param == "fsspec":
        yield faulty_stores.Fsspec(tmp_path, monkeypatch)
    elif request.param == "memory":
        yield faulty_stores.Memory(monkeypatch)
    else:
        yield faulty_stores.ThirdParty()


class Trial:
    """The checks around one kind of save to one URL."""

    def __init__(self, store, kind, client, monkeypatch):
        self.store, self.kind, self.monkeypatch = store, kind, monkeypatch
        self.url = f"{store.folder}/model.{kind.suffix}"
        self.access = {"client": client, "storage_options": store.options}

    async def found(self):
        """Load the checkpoint, check that it is whole, and return "old" or "new"."""
        kind = self.kind
        try:
            loaded = await aiotensor.load(self.url, key=(kind.old or {}).get("key"), **self.access)
        except aiotensor.WrongKeyError:
            assert_same(await aiotensor.load(self.url, key=KEYS[1], **self.access), kind.new)
            return "new"
        except aiotensor.NotFoundError:
            assert kind.old is None and f"model.{kind.suffix}" not in self.store.names()
            return "old"
        is_old = loaded["b"].dtype == torch.float32 and loaded["b"][0] == -1
        assert_same(loaded, state(1) if is_old else kind.new)
        return "old" if is_old else "new"

    async def prune(self):
        """Save the old checkpoint with `prune=True`. Returns how many files that uses."""
        options = self.kind.old or {}
        if "key" in options:  # either key may be needed to open what is there
            await save(self.url, state(1), key=KEYS, prune=True, durable=False, **self.access)
        await save(self.url, state(1), prune=True, durable=False, **options, **self.access)
        return 3 if options == SHARDED else 2 if self.kind.suffix == "onnx" else 1

    async def reset(self):
        """Check that a pruning save removes all that is left, and restore the starting point."""
        with self.monkeypatch.context() as patch:
            self.store.expire_leases(patch)
            file_count = await self.prune()
        assert len(self.store.names()) == file_count, self.store.names()
        if self.kind.old is None:
            await self.delete(self.url)
        self.starting_names = self.store.names()

    async def delete(self, url):
        async with locate(url, self.access["client"], self.store.options) as location:
            await location.store.delete(url)

    async def inject(self, fault, position):
        """Run the save with one fault, and return which checkpoint it left."""
        store, kind = self.store, self.kind
        options = store.options | {"retries": int(fault is Fault.LOST_REPLY)}
        access = self.access | {"storage_options": options}
        task = await store.run(
            kind.call(self.url, kind.new, **kind.options, **access), fault, position
        )
        with suppress(
            asyncio.CancelledError if fault is Fault.CANCEL else aiotensor.AiotensorError
        ):
            task.result()
        has_returned = not (task.cancelled() or task.exception())
        assert has_returned or store.has_fired
        found = await self.found()
        assert found == "new" or not has_returned
        if fault is Fault.OVERTAKEN:  # this save comes too early to see all that will be left
            await self.prune()
        if store.apply_held():
            found = await self.found()
            assert found == "new" or not has_returned or fault is Fault.OVERTAKEN
        if fault is not Fault.OVERTAKEN and (found, store.names()) != ("old", self.starting_names):
            if found == "old" and kind.old is None and "max_shard_bytes" in kind.options:
                # With no index there, a pruning save must assume that it was renamed.
                await save(self.url, state(1), durable=False, **self.access)
            await self.reset()
        return found


@pytest.mark.parametrize(("faulty", "kind"), CASES, indirect=["faulty"])
async def test_a_fault_at_every_step(faulty, kind, monkeypatch):
    async with aiotensor.Client() as client:
        trial = Trial(faulty, KINDS[kind], client, monkeypatch)
        await trial.reset()
        for fault in faults_for(faulty, kind):
            outcomes = set()
            for position in itertools.count():
                try:
                    outcomes.add(await trial.inject(fault, position))
                except BaseException as error:
                    error.add_note(f"at step {position}, where {fault.value}")
                    raise
                if not faulty.has_fired:
                    break
            assert position > 0
            if fault is Fault.OUTAGE:
                assert outcomes == {"old", "new"}


@pytest.mark.parametrize("call", [save, start_save, create])
@pytest.mark.parametrize("fault", faulty_stores.FileObject.faults)
async def test_a_fault_at_every_call_to_a_file_object(call, fault):
    store = faulty_stores.FileObject()
    for position in itertools.count():
        file = io.BytesIO()
        file.write(b"old")
        task = await store.run(call(store.wrap(file), state(2)), fault, position)
        has_returned = not (task.cancelled() or task.exception())
        assert file.getvalue().startswith(b"old")
        if has_returned or file.getvalue() != b"old":
            file.seek(3)
            assert_same(await aiotensor.load(file), state(2))
        if not store.has_fired:
            break
    assert has_returned and position > 2
