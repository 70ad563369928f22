"""Connecting to a host with several addresses, and receiving pipelined Redis replies."""

import asyncio
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor.drivers.redis.layout import ValueRange
from aiotensor.drivers.redis.socket_client import _Replies
from harness import servers
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks


@pytest.fixture
def silent_port():
    """A port that neither accepts nor refuses connections, because its queue is full."""
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        for _ in range(3):
            filler = cleanup.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


async def test_dead_addresses_are_passed_over_and_a_load_shares_look_ups(
    web, silent_port, monkeypatch
):
    ports, look_ups = [servers.free_ports(1)[0], silent_port, int(web.url.rpartition(":")[2])], []

    async def getaddrinfo(host, port, **_):
        look_ups.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", p)) for p in ports]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    web.files["/model"] = saved(state := blocks(16, 2 * MIB))
    options = {"retries": 0, "proxy": ""}
    assert_same(await aiotensor.load("http://localhost/model", storage_options=options), state)
    assert 0 < len(look_ups) < len(web.log) / 2


async def test_connecting_times_out_or_is_cancelled(silent_port):
    url = f"http://127.0.0.1:{silent_port}/model"
    with pytest.raises(aiotensor.TransportError, match="no progress"):
        await aiotensor.load(url, storage_options={"timeout": 0.2, "retries": 0})
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(aiotensor.load(url, storage_options={"timeout": 3600}), 0.2)


def sending(reply, step):
    """A connection that delivers `reply`, at most `step` bytes at a time, and then ends."""
    rest = bytearray(reply)

    def receive_all(buffers):
        total = 0
        for buffer in buffers:
            nbytes = min(len(buffer), len(rest), step - total)
            buffer[:nbytes] = rest[:nbytes]
            del rest[:nbytes]
            total += nbytes
        return total

    def early_close_error(nbytes_done):
        return aiotensor.TransportError(nbytes_done=nbytes_done)

    return SimpleNamespace(receive_all=receive_all, early_close_error=early_close_error)


def bulk(value):
    return b"$%d\r\n%b\r\n" % (len(value), value)


VALUES = st.lists(st.binary(min_size=1, max_size=30), min_size=1, max_size=6)


@given(VALUES, st.integers(1, 200), st.data())
def test_only_the_values_before_an_unexpected_reply_count(values, step, data):
    count = data.draw(st.integers(0, len(values)))
    replies = list(map(bulk, values))
    if count < len(values):
        wrong = [b"$-1\r\n", b"-MOVED 1 a:1\r\n", bulk(values[count][1:]), bulk(values[count] * 10)]
        replies[count] = data.draw(st.sampled_from(wrong))
    buffer = bytearray(sum(map(len, values)))
    received = _Replies(memoryview(buffer))
    ranges = [ValueRange("key", 0, len(value), True) for value in values]
    assert received.receive(sending(b"".join(replies), step), ranges) == (count == len(values))
    assert received.count == count
    assert buffer[: received.nbytes] == b"".join(values[:count])


@given(VALUES, st.integers(1, 200), st.data())
def test_a_cut_reply_reports_only_bytes_that_have_arrived(values, step, data):
    whole = b"".join(map(bulk, values))
    cut = data.draw(st.integers(0, len(whole) - 1))
    buffer = bytearray(sum(map(len, values)))
    ranges = [ValueRange("key", 0, len(value), True) for value in values]
    with pytest.raises(aiotensor.TransportError) as caught:
        _Replies(memoryview(buffer)).receive(sending(whole[:cut], step), ranges)
    done = caught.value.nbytes_done
    assert buffer[:done] == b"".join(values)[:done]
    assert done >= cut - 7 * len(values)  # each value has at most 7 bytes of framing


@pytest.mark.parametrize("url", ["s3://bucket/model", "redis://localhost:1/model"])
async def test_a_cancel_does_not_wait_for_a_slow_look_up(url, monkeypatch):
    began, release, ended = threading.Event(), threading.Event(), threading.Event()

    def getaddrinfo(*args, flags=0, **kwargs):
        if not flags & socket.AI_NUMERICHOST:
            began.set()
            release.wait(10)
            ended.set()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    s3 = {"endpoint_url": "http://localhost:1", "anonymous": True, "proxy": ""}
    options = s3 if url.startswith("s3") else {}
    task = asyncio.create_task(aiotensor.save(blocks(1, MIB), url, storage_options=options))
    while not (began.is_set() or task.done()):
        await asyncio.sleep(0.005)
    task.cancel()
    await asyncio.wait([task])
    has_waited = ended.is_set()
    release.set()
    for thread in threading.enumerate():
        if thread.name == "aiotensor-resolver":
            thread.join(10)
    assert task.cancelled() and not has_waited
