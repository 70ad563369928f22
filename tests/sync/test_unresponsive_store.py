"""Ctrl-C and closing a client do not wait for a store that has stopped answering.

The store's timeout is an hour, so a call that waited for it would fail the test.
"""

import signal
import threading

import pytest
import torch

from aiotensor import sync
from harness.proxy import Proxy
from harness.stores import BUCKET

OLD, NEW = {"w": torch.zeros(4)}, {"w": torch.ones(4)}


@pytest.fixture(params=["s3", "redis"])
def proxied(request, name):
    """A proxy in front of a real store, a URL that goes through it, and a client for that URL."""
    server = request.getfixturevalue("minio" if request.param == "s3" else "redis_server")
    with Proxy(server.port) as proxy:
        url, options = f"redis://{proxy.address}/{name}", {"timeout": 3600}
        if request.param == "s3":
            url = f"s3://{BUCKET}/{name}"
            options["endpoint_url"] = f"http://{proxy.address}"
        yield proxy, url, {url: options}


@pytest.fixture(autouse=True)
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def create(url, client):
    with sync.create(url, client=client) as writer:
        writer.write("w", NEW["w"])


def start_and_cancel(url, client):
    pending = sync.start_save(NEW, url, client=client)
    try:
        pending.wait()
    finally:
        pending.cancel()


CALLS = {
    "load": lambda url, client: sync.load(url, client=client),
    "sharded save": lambda url, client: sync.save(NEW, url, max_shard_bytes=8, client=client),
    "create": create,
    "pending save": start_and_cancel,
}


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_with_the_store_frozen(proxied, call):
    proxy, url, options = proxied
    forward, first = proxy.on_request, threading.Lock()

    def freeze(link, data):
        if first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return link.stall()

    with sync.Client(storage_options=options) as client:
        sync.save(OLD, url, client=client)
        proxy.on_request = freeze
        with pytest.raises(KeyboardInterrupt):
            CALLS[call](url, client)
    proxy.on_request = forward
    with sync.Client(storage_options=options) as client:
        assert torch.equal(sync.load(url, client=client)["w"], OLD["w"])


@pytest.mark.parametrize("is_dead", [False, True])
def test_closing_a_client_with_idle_connections(proxied, is_dead):
    proxy, url, options = proxied
    with sync.Client(storage_options=options) as client:
        sync.save(OLD, url, client=client)
        sync.load(url, client=client)
        assert proxy.links
        proxy.on_request = lambda link, data: link.cut() if is_dead else link.stall()
        for link in list(proxy.links) if is_dead else ():
            link.cut()
    assert not [t for t in threading.enumerate() if t.name.startswith("aiotensor")]
