"""Redis as services run it: with failovers, sharding proxies, client certificates and clusters."""

import asyncio
import json
import time

import pytest
import trustme

import aiotensor
from aiotensor.drivers.net import openssl
from aiotensor.drivers.redis import server as server_module
from aiotensor.drivers.redis.journal import Journal
from aiotensor.drivers.redis.server import Server
from harness import stores
from harness.proxy import Proxy
from harness.servers import free_ports

FEW_RETRIES = {"retries": 1}


def permanent_keys(client, name):
    return {key for key in client.scan_iter(f"aiotensor:{name}:*") if client.pttl(key) == -1}


def published_keys(client, name):
    head = json.loads(client.get(f"aiotensor:{name}"))
    count = -(-head["size"] // head["chunk_nbytes"])
    return {f"aiotensor:{name}:{head['generation']}:{n}".encode() for n in range(count)}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with an authority, a certificate for the name localhost only, and a client's."""
    folder, authority = tmp_path_factory.mktemp("certificates"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for role, name in (("server", "localhost"), ("client", "client.example")):
        leaf = authority.issue_cert(name)
        leaf.cert_chain_pems[0].write_to_path(folder / role)
        leaf.private_key_pem.write_to_path(folder / f"{role}.key")
    return folder


@pytest.fixture(scope="module")
def lone_node(tmp_path_factory, certificates):
    """A cluster of one node. It also has a TLS port, which asks for a client certificate."""
    bus_port, tls_port = free_ports(2)
    settings = {
        "cluster-enabled": "yes",
        "cluster-port": bus_port,
        "cluster-announce-ip": "127.0.0.1",
        "tls-port": tls_port,
        "tls-cert-file": certificates / "server",
        "tls-key-file": certificates / "server.key",
        "tls-ca-cert-file": certificates / "ca",
    }
    arguments = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    with stores.redis_server(tmp_path_factory.mktemp("node"), *arguments) as node:
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        while node.client.cluster("INFO")["cluster_state"] != "ok":
            time.sleep(0.05)
        yield node, tls_port


@pytest.mark.parametrize("in_place", [True, False])
async def test_a_client_follows_a_failover(redis_server, tmp_path, name, in_place):
    options = {"in_place": in_place} | FEW_RETRIES
    with stores.redis_server(tmp_path) as old, Proxy(old.port) as proxy:
        url = f"redis://{proxy.address}/{name}"
        async with aiotensor.Client() as client:
            await aiotensor.save({"step": 1}, url, client=client, storage_options=options)
            proxy.target_port = redis_server.port
            old.client.execute_command("REPLICAOF", "127.0.0.1", free_ports(1)[0])
            await aiotensor.save({"step": 2}, url, client=client, storage_options=options)
        assert await aiotensor.load(f"{redis_server.url}/{name}") == {"step": 2}
        with pytest.raises(aiotensor.AccessError, match="replica"):
            await aiotensor.save({"step": 3}, f"{old.url}/{name}", storage_options=options)


async def test_a_sharding_proxy_that_looks_like_one_server(lone_node, name):
    node, _ = lone_node
    with Proxy(node.port) as proxy:
        proxy.on_reply = lambda _, data: data.replace(b"$7\r\ncluster", b"$10\r\nstandalone")
        url = f"redis://{proxy.address}/{name}"
        for step in range(2):
            await aiotensor.save({"step": step}, url, storage_options={"chunk_nbytes": 20})
            assert await aiotensor.load(url) == {"step": step}
            assert permanent_keys(node.client, name) == published_keys(node.client, name)


@pytest.mark.parametrize("library", ["openssl", "ssl", "redis-py"])
async def test_a_client_certificate_and_a_cluster_that_announces_addresses(
    lone_node, certificates, name, library, monkeypatch
):
    if library == "ssl":
        monkeypatch.setattr(openssl, "find_library", lambda: None)
    if library != "redis-py":  # the driver's own sockets must carry the chunks, with no fallback
        command = Server.command

        async def only_heads(self, *words):
            assert words == ("GET", f"aiotensor:{name}")
            return await command(self, *words)

        monkeypatch.setattr(Server, "command", only_heads)
    url = f"rediss://localhost:{lone_node[1]}/{name}"
    options = {
        "ca_file": certificates / "ca",
        "client_cert_file": certificates / "client",
        "client_key_file": certificates / "client.key",
        "server_name": "localhost",
        "in_place": library != "redis-py",
        "retries": 0,
    }
    await aiotensor.save({"step": 1}, url, storage_options=options)
    assert await aiotensor.load(url, storage_options=options) == {"step": 1}
    for server_name in (None, "other.example"):
        with pytest.raises(aiotensor.TransportError, match="server_name"):
            await aiotensor.load(url, storage_options=options | {"server_name": server_name})
    with pytest.raises(aiotensor.TransportError):
        await aiotensor.load(url, storage_options={"ca_file": certificates / "ca", "retries": 0})
    with pytest.raises(ValueError, match="client certificate"):
        wrong_key = {"client_key_file": certificates / "server.key"}
        await aiotensor.load(url, storage_options=options | wrong_key)


async def test_a_database_in_a_cluster_is_refused(redis_cluster, redis_server, name, monkeypatch):
    with pytest.raises(ValueError, match="only database 0"):
        await aiotensor.save({"step": 1}, f"{redis_cluster.url}/{name}?db=2")

    async def cluster_mode(client):  # Valkey's clusters accept SELECT
        return b"cluster"

    monkeypatch.setattr(server_module, "_mode_of", cluster_mode)
    with pytest.raises(ValueError, match="only database 0"):
        await aiotensor.save({"step": 1}, f"{redis_server.url}/{name}?db=2")


async def test_what_a_writer_leaves_at_any_step_of_a_cluster_commit_expires(
    redis_cluster, name, monkeypatch
):
    url, client = f"{redis_cluster.url}/{name}", redis_cluster.client
    options = {"chunk_nbytes": 50, "retries": 0}
    with_client, most_left = Server.with_client, 0
    for last_request in range(1000):
        await aiotensor.save({"step": 1}, url, storage_options=options)
        assert permanent_keys(client, name) == published_keys(client, name)
        requests = 0

        async def die(self, work, last_request=last_request):
            nonlocal requests
            requests += 1
            if requests > last_request:
                raise aiotensor.TransportError("the writer is gone")
            return await with_client(self, work)

        with monkeypatch.context() as patch:
            patch.setattr(Server, "with_client", die)
            saving = aiotensor.save({"step": 2}, url, storage_options=options)
            [outcome] = await asyncio.gather(saving, return_exceptions=True)
        assert await aiotensor.load(url) == {"step": 1 if isinstance(outcome, Exception) else 2}
        most_left = max(most_left, len(permanent_keys(client, name) - published_keys(client, name)))
        for claim in client.scan_iter(f"aiotensor:{name}:*:journal:*"):
            assert client.pttl(claim) > 0
            client.delete(claim)  # as if its lease had run out
        if requests <= last_request:
            break
    assert most_left > 1


@pytest.mark.parametrize("lease_ran_out", [False, True])
async def test_a_sweep_never_damages_a_slow_writer(redis_cluster, name, monkeypatch, lease_ran_out):
    url, client = f"{redis_cluster.url}/{name}", redis_cluster.client
    announce = Journal.announce

    async def announce_and_be_overtaken(self, *args):
        await announce(self, *args)
        monkeypatch.setattr(Journal, "announce", announce)
        if lease_ran_out:
            client.delete(*client.scan_iter(f"aiotensor:{name}:*:journal:*"))
        await aiotensor.save({"writer": "fast"}, url)

    monkeypatch.setattr(Journal, "announce", announce_and_be_overtaken)
    if lease_ran_out:
        with pytest.raises(aiotensor.StoreFullError, match="lease"):
            await aiotensor.save({"writer": "slow"}, url)
    else:
        await aiotensor.save({"writer": "slow"}, url)
    assert await aiotensor.load(url) == {"writer": "fast" if lease_ran_out else "slow"}
    assert permanent_keys(client, name) == published_keys(client, name)
