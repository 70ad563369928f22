"""How the body of an S3 upload crosses the network, and what happens when the server objects."""

import asyncio
import re
import socket
import ssl
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import trustme

import aiotensor
from aiotensor.drivers.net.connection import Connection
from aiotensor.drivers.s3 import upload
from harness import stores
from harness.proxy import Proxy
from harness.stores import BUCKET
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks, model

SMALL_PARTS = {"part_nbytes": 5 * MIB}


@pytest.fixture
def url(name):
    return f"s3://{BUCKET}/{name}"


@pytest.fixture
def proxy(minio, monkeypatch):
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy


@pytest.fixture(params=["http", "https"])
def serve_once(request, tmp_path):
    """Starts a server that calls `respond(connection)` after one request's headers."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)

    def serve(listener, respond):
        with suppress(OSError):
            connection, _ = listener.accept()
            listener.close()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if request.param == "https":
                connection = tls.wrap_socket(connection, server_side=True)
            with connection:
                connection.recv(1 << 16)
                respond(connection)

    def start(respond):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(10)
        endpoint = f"{request.param}://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=serve, args=(listener, respond))
        thread.start()
        threads.callback(thread.join)
        return {"endpoint_url": endpoint, "ca_file": ca_file, "retries": 0, "part_nbytes": 64 * MIB}

    with ExitStack() as threads:
        yield start


async def test_an_upload_that_is_slow_but_moving_outlasts_the_timeout(serve_once, url):
    def read_slowly(connection):
        for _ in range(7):  # 2.8 seconds in all, with pauses that stall the sender
            time.sleep(0.4)
            received = 0
            while received < 4 * MIB:
                received += len(connection.recv(MIB) or bytes(MIB))
        connection.settimeout(0.3)
        with suppress(TimeoutError):
            while connection.recv(MIB):
                pass
        connection.sendall(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n')

    options = serve_once(read_slowly) | {"timeout": 1.5}
    receipt = await aiotensor.save(blocks(1, 40 * MIB), url, storage_options=options)
    assert receipt.nbytes > 40 * MIB


@pytest.mark.parametrize("secure", [False, True])
async def test_each_part_is_sent_in_one_call(tmp_path, monkeypatch, url, secure):
    sizes, send = [], Connection.send

    def record_sizes(self, *messages):
        sizes.extend(map(len, messages))
        send(self, *messages)

    monkeypatch.setattr(Connection, "send", record_sizes)
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with stores.minio(tmp_path, secure=secure) as server:
        options = {"endpoint_url": server.url, "ca_file": server.ca_file, **SMALL_PARTS}
        receipt = await aiotensor.save(model(), url, storage_options=options)
        bodies = sorted((nbytes for nbytes in sizes if nbytes > 4096), reverse=True)
        assert bodies == [5 * MIB, 5 * MIB, receipt.nbytes - 10 * MIB]
        assert_same(await aiotensor.load(url, storage_options=options), model())


async def test_uploads_are_signed_in_headers_and_expect_nothing(proxy, url, http_options):
    heads = []

    def record_heads(link, data):
        heads.extend(re.findall(rb"(?s)^put /.*?\r\n\r\n", data[:4096].lower()))
        return data

    proxy.on_request = record_heads
    await aiotensor.save(model(), url, storage_options=SMALL_PARTS | http_options)
    assert len(heads) == 3
    for head in heads:
        assert b"\r\nauthorization: aws4-hmac-sha256 " in head
        assert not re.search(rb"x-amz-signature|\nexpect:|chunked", head)
    assert_same(await aiotensor.load(url), model())


async def test_a_part_waits_for_its_copy_while_the_next_part_fills(proxy, url, monkeypatch):
    """The first copy ends only after the second, so copying one after another would fail."""
    second_copy, calls, copy = threading.Event(), iter(range(100)), upload.copy

    def copy_out_of_order(source, target):
        if next(calls) == 0:
            assert second_copy.wait(10)
        copy(source, target)
        second_copy.set()

    monkeypatch.setattr(upload, "copy", copy_out_of_order)
    await aiotensor.save(blocks(20), url, storage_options=SMALL_PARTS)
    assert_same(await aiotensor.load(url), blocks(20))


@pytest.mark.parametrize(
    ("status", "error"), [(403, aiotensor.AccessError), (200, aiotensor.TransportError)]
)
async def test_a_server_that_answers_and_hangs_up_during_the_body(serve_once, url, status, error):
    reply = b'HTTP/1.1 %d Early\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n' % status
    options = serve_once(lambda connection: connection.sendall(reply))
    with pytest.raises(error):
        await aiotensor.save(blocks(40), url, storage_options=options)


async def test_a_server_that_stops_reading(serve_once, url, http_options):
    done = threading.Event()
    options = serve_once(lambda connection: done.wait(20)) | http_options | {"timeout": 0.5}
    try:
        with pytest.raises(aiotensor.TransportError, match="no progress"):
            await aiotensor.save(blocks(40), url, storage_options=options)
    finally:
        done.set()


async def test_cancelling_interrupts_a_body(serve_once, url):
    started, done = threading.Event(), threading.Event()
    options = serve_once(lambda connection: (started.set(), done.wait())) | {"timeout": 3600}
    saving = asyncio.create_task(aiotensor.save(blocks(40), url, storage_options=options))
    await asyncio.to_thread(started.wait)
    saving.cancel()
    await asyncio.wait([saving])
    done.set()
    assert saving.cancelled()


@pytest.mark.parametrize(
    ("needle", "status", "code"),
    [(b"partNumber=2", 503, "SlowDown"), (b"<CompleteMultipartUpload", 200, "InternalError")],
)
async def test_a_refusal_is_retried(proxy, url, http_options, needle, status, code):
    fired = proxy.once(needle, lambda link, _: link.answer(status, code))
    await aiotensor.save(model(), url, storage_options=SMALL_PARTS | http_options)
    assert fired.is_set()
    assert_same(await aiotensor.load(url), model())
