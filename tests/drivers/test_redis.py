"""The Redis driver against a real server and a cluster: the commit protocol, expiry and faults."""

import asyncio
import json
import subprocess
import sys

import pytest
import redis
import redis.asyncio.cluster

import aiotensor
from aiotensor.drivers.redis.driver import RedisDriver
from aiotensor.drivers.redis.server import Server
from harness import stores
from harness.proxy import Proxy, lose_reply
from harness.servers import free_ports
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks, model


@pytest.fixture(params=["redis_server", "redis_cluster"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def url(server, name):
    return f"{server.url}/{name}"


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server.port) as proxy:
        yield proxy


def chunk_ttls(server, name):
    """Return the milliseconds until each of an object's chunks expires. -1 means never."""
    return {key: server.client.pttl(key) for key in server.client.scan_iter(f"aiotensor:{name}:*")}


async def test_the_old_generation_gets_a_grace_period(server, url, name):
    await aiotensor.save(model(0), url)
    old = chunk_ttls(server, name)
    async with aiotensor.open(url) as checkpoint:
        await aiotensor.save(model(1), url, storage_options={"grace": 50})
        assert_same(await checkpoint.get("embed"), model(0)["embed"])
        assert_same(await aiotensor.load(url), model(1))
        for key, ttl_ms in chunk_ttls(server, name).items():
            if key in old:
                assert 0 < ttl_ms <= 50_000
            else:
                assert ttl_ms == -1
        server.client.delete(*old)
        with pytest.raises(aiotensor.SourceChangedError):
            await checkpoint.get("embed")


async def test_ttl(server, url, name):
    await aiotensor.save(model(), url, storage_options={"ttl": 1000})
    head = server.client.pttl(f"aiotensor:{name}")
    assert 0 < head <= 1_000_000 < min(chunk_ttls(server, name).values())


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("damage", [lambda c, key: c.delete(key), lambda c, key: c.set(key, "cut")])
async def test_an_evicted_chunk_is_an_error_even_unverified(server, url, name, in_place, damage):
    await aiotensor.save(model(), url)
    damage(server.client, next(key for key in chunk_ttls(server, name) if key.endswith(b":4")))
    with pytest.raises(aiotensor.IntegrityError, match="evicted"):
        await aiotensor.load(url, verify=False, storage_options={"in_place": in_place})


async def test_a_chunk_evicted_during_a_save(server, url, name):
    await aiotensor.save({"old": 1}, url)
    old = chunk_ttls(server, name)

    def evict(done, total):
        if done == total:
            server.client.delete(min(chunk_ttls(server, name).keys() - old))

    with pytest.raises(aiotensor.StoreFullError, match="evicted"):
        await aiotensor.save(model(), url, progress=evict)
    assert await aiotensor.load(url) == {"old": 1}
    assert chunk_ttls(server, name) == old


async def test_a_slow_save_renews_its_lease(server, url):
    async def slowly():
        for _ in range(3):
            yield memoryview(b"x" * 10)
            await asyncio.sleep(0.5)

    driver = RedisDriver(lease=0.9, chunk_nbytes=10)
    await driver.write(url, slowly(), size=None, overwrite=True, if_version=None)
    async with driver.open(url) as source:
        await source.read_into(found := memoryview(bytearray(30)), offset=0)
    await driver.aclose()
    assert found == b"x" * 30


async def test_the_chunks_of_a_killed_writer_expire(server, url, name):
    await aiotensor.save({"old": 1}, url)
    old = chunk_ttls(server, name)
    script = (
        "import os, sys, torch, aiotensor\n"
        "die = lambda done, total: done == total and os.kill(os.getpid(), 9)\n"
        "aiotensor.sync.save(torch.ones(5 << 20), sys.argv[1], progress=die)"
    )
    assert subprocess.run([sys.executable, "-c", script, url]).returncode == -9
    assert await aiotensor.load(url) == {"old": 1}
    left = [ttl_ms for key, ttl_ms in chunk_ttls(server, name).items() if key not in old]
    assert left and min(left) > 0


async def test_chunks_spread_over_a_cluster_whatever_the_name(redis_cluster, name):
    url = f"{redis_cluster.url}/{name}%7Btag%7D"
    await aiotensor.save(blocks(40), url)
    keys = redis_cluster.client.scan_iter(f"aiotensor:{name}*")
    assert len({redis_cluster.client.get_node_from_key(key).port for key in keys}) == 3


async def test_a_slot_that_moves_during_a_load(tmp_path):
    with stores.redis_cluster(tmp_path) as cluster:
        await aiotensor.save(model(), url := f"{cluster.url}/model")
        async with aiotensor.open(url) as checkpoint:
            client = cluster.client
            [key] = client.scan_iter("aiotensor:model:*:3")
            slot, old = client.keyslot(key), client.get_node_from_key(key)
            new = next(node for node in client.get_primaries() if node.port != old.port)
            old_id, new_id = (client.cluster_myid(node) for node in (old, new))
            old_node, new_node = (client.get_redis_connection(node) for node in (old, new))
            new_node.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
            old_node.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)
            for moved in old_node.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100):
                old_node.migrate("127.0.0.1", new.port, moved, 0, 5000)
            assert_same(await checkpoint.get("embed"), model()["embed"])  # -ASK
            for node in (new_node, old_node):
                node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new_id)
            assert_same(await checkpoint.get("embed"), model()["embed"])  # -MOVED


async def test_tls_a_user_and_a_database(tmp_path):
    user = ["--user", "reader", "on", ">p@ss/word", "~aiotensor:*", "+@all"]
    with stores.redis_server(tmp_path, *user, secure=True) as server:
        address, options = server.url.removeprefix("rediss://"), {"ca_file": server.ca_file}
        url = f"rediss://reader:p%40ss%2Fword@{address}/1/2?db=3"
        receipt = await aiotensor.save(model(), url, storage_options=options)
        assert receipt.url == f"rediss://{address}/1/2?db=3"
        server.client.execute_command("ACL", "SETUSER", "default", "-get", "-getrange")
        assert_same(await aiotensor.load(url, storage_options=options), model())
        with redis.Redis("127.0.0.1", server.port, db=3) as database_3:
            assert database_3.exists("aiotensor:1/2")
        with pytest.raises(aiotensor.TransportError, match="certificate"):
            await aiotensor.load(url)
        for wrong in (url.replace("word", "wort"), f"{server.url}/1/2?db=3"):
            with pytest.raises(aiotensor.AccessError) as raised:
                await aiotensor.load(wrong, storage_options=options)
            assert "p%40ss" not in str(raised.value)


async def test_a_full_server_with_a_limit_on_values(tmp_path):
    limits = ["--maxmemory", "30mb", "--proto-max-bulk-len", "1mb"]
    with stores.redis_server(tmp_path, *limits) as server:
        await aiotensor.save(model(), url := f"{server.url}/model")
        keys = set(server.client.keys())
        with pytest.raises(aiotensor.StoreFullError, match="maxmemory"):
            await aiotensor.save(blocks(40), url, storage_options={"chunk_nbytes": 100_000})
        assert set(server.client.keys()) == keys
        assert_same(await aiotensor.load(url), model())


async def test_other_failures(redis_server, name):
    url = f"{redis_server.url}/{name}"
    with pytest.raises(aiotensor.NotFoundError):
        await aiotensor.load(url)
    with pytest.raises(aiotensor.TransportError):
        await aiotensor.load(
            f"redis://127.0.0.1:{free_ports(1)[0]}/a", storage_options={"retries": 1}
        )
    for value, cause in [("junk", "did not write"), ('{"layout": 2}', "layout 2")]:
        redis_server.client.set(f"aiotensor:{name}", value)
        with pytest.raises(aiotensor.FormatError, match=cause):
            await aiotensor.load(url)
    for wrong in (redis_server.url, f"{url}?db=x", f"{url}?bd=1", "redis://:hun/ter2@127.0.0.1/a"):
        with pytest.raises(ValueError, match="has the form") as raised:
            await aiotensor.load(wrong)
        assert "hun" not in str(raised.value)


@pytest.mark.parametrize(
    ("needle", "fault"), [(b"SET", lambda link, _: link.cut()), (b"EVAL", lose_reply)]
)
async def test_a_save_survives_a_fault(proxy, name, needle, fault):
    fired = proxy.once(b"\r\n%b\r\n" % needle, fault)
    await aiotensor.save(model(), url := f"redis://{proxy.address}/{name}", overwrite=False)
    assert fired.is_set()
    assert_same(await aiotensor.load(url), model())


@pytest.mark.parametrize("in_place", [True, False])
async def test_a_set_that_arrives_after_the_swap_changes_nothing(
    redis_server, proxy, name, in_place
):
    requests = []
    proxy.on_request = lambda link, data: requests.append(data) or data
    url = f"redis://{proxy.address}/{name}"
    await aiotensor.save({"step": 1}, url, storage_options={"in_place": in_place})
    sent = b"".join(requests)
    start = sent.rindex(b"*", 0, sent.index(b"\r\nSET\r\n"))
    end = sent.rindex(b"*", 0, sent.index(b"\r\nGET\r\n", start))
    reader, writer = await asyncio.open_connection("127.0.0.1", redis_server.port)
    writer.write(sent[start:end])
    assert await reader.readline() == b"$-1\r\n"
    writer.close()
    await writer.wait_closed()
    assert list(chunk_ttls(redis_server, name).values()) == [-1]


async def test_a_save_to_slots_that_have_moved(redis_cluster, name, monkeypatch):
    node = redis_cluster.client.get_primaries()[0]
    monkeypatch.setattr(Server, "node_for", lambda *_: (node.host, node.port))
    await aiotensor.save(model(), url := f"{redis_cluster.url}/{name}")
    assert_same(await aiotensor.load(url), model())


@pytest.mark.parametrize("in_place", [True, False])
async def test_interrupted_replies_are_resumed(proxy, name, in_place):
    await aiotensor.save(model(), url := f"redis://{proxy.address}/{name}")
    proxy.on_reply = lambda link, data: link.cut() if link.received_nbytes > 3 * MIB else data
    assert_same(await aiotensor.load(url, storage_options={"in_place": in_place}), model())
    assert proxy.received_nbytes < 20 * MIB


@pytest.mark.parametrize("in_place", [True, False])
async def test_a_stalled_server(proxy, name, in_place):
    await aiotensor.save(model(), url := f"redis://{proxy.address}/{name}")
    proxy.on_reply = lambda link, data: link.stall() if link.received_nbytes > 300_000 else data
    loading = asyncio.create_task(aiotensor.load(url, storage_options={"in_place": in_place}))
    await asyncio.to_thread(proxy.stalled.wait)
    loading.cancel()
    await asyncio.wait([loading])
    assert loading.cancelled()
    with pytest.raises(aiotensor.TransportError, match="timeout"):
        await aiotensor.load(
            url, storage_options={"in_place": in_place, "timeout": 0.2, "retries": 0}
        )


def lose_first_swap_reply(monkeypatch, meanwhile):
    """Let the first swap script run, call `meanwhile`, and then lose the script's reply.

    The fault is injected below redis-py's own retries, so that a silent retry would be noticed.
    """
    pending = [meanwhile]

    def losing(parse_response):
        async def parse(self, connection, command, **options):
            reply = await parse_response(self, connection, command, **options)
            if command == "EVAL" and reply == b"done" and pending:
                await asyncio.to_thread(pending.pop())
                raise redis.ConnectionError("lost")
            return reply

        return parse

    for kind in (redis.asyncio.Redis, redis.asyncio.cluster.ClusterNode):
        monkeypatch.setattr(kind, "parse_response", losing(kind.parse_response))


async def test_a_save_that_is_replaced_while_its_reply_is_lost_is_not_published_again(
    server, url, name, monkeypatch
):
    lose_first_swap_reply(monkeypatch, lambda: aiotensor.sync.save(model(1), url))
    await aiotensor.save(model(0), url)
    assert_same(await aiotensor.load(url), model(1))
    current = json.loads(server.client.get(f"aiotensor:{name}"))["generation"].encode()
    assert all(
        (ttl_ms == -1) == (current in key) for key, ttl_ms in chunk_ttls(server, name).items()
    )


async def test_a_save_with_an_unknown_outcome_raises(server, url, name, monkeypatch):
    await aiotensor.save({"old": 1}, url)
    lose_first_swap_reply(monkeypatch, lambda: server.client.delete(f"aiotensor:{name}"))
    with pytest.raises(aiotensor.TransportError, match="save it again"):
        await aiotensor.save({"new": 1}, url)


@pytest.mark.parametrize("ttl", [None, 1000])
async def test_a_renewal_that_arrives_after_the_swap_shortens_no_ttl(
    server, url, name, monkeypatch, ttl
):
    held, commands = [], Server.commands

    async def hold_back(self, batch):
        held.extend(batch)

    async def until_renewed():
        yield memoryview(b"x" * 10)
        monkeypatch.setattr(Server, "commands", hold_back)
        while not held:
            await asyncio.sleep(0.01)
        monkeypatch.setattr(Server, "commands", commands)

    driver = RedisDriver(lease=3, chunk_nbytes=10, ttl=ttl)
    await driver.write(url, until_renewed(), size=None, overwrite=True, if_version=None)
    await driver.aclose()
    for words in held:
        server.client.execute_command(*words)
    [ttl_ms] = chunk_ttls(server, name).values()
    if ttl:
        assert ttl_ms > 900_000
    else:
        assert ttl_ms == -1


async def test_a_user_who_lacks_a_command_destroys_nothing(tmp_path):
    needed = ["get", "getrange", "set", "eval", "exists", "persist", "pexpire"]
    with stores.redis_server(tmp_path) as server:
        url = f"redis://few:word@127.0.0.1:{server.port}/model"

        def allow(commands):
            rules = [
                "reset",
                "on",
                ">word",
                "~aiotensor:*",
                *(f"+{command}" for command in commands),
            ]
            server.client.execute_command("ACL", "SETUSER", "few", *rules)

        allow(needed)
        for seed in (0, 1):
            await aiotensor.save(model(seed), url)
        before = {key for key, ttl_ms in chunk_ttls(server, "model").items() if ttl_ms == -1}
        for lacking in sorted(set(needed) - {"getrange"}):
            allow({*needed, "unlink"} - {lacking})
            with pytest.raises(aiotensor.AccessError):
                await aiotensor.save(model(2), url)
            assert {
                key for key, ttl_ms in chunk_ttls(server, "model").items() if ttl_ms == -1
            } == before
            assert_same(await aiotensor.load(f"{server.url}/model"), model(1))
