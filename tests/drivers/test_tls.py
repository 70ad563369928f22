"""Which servers TLS accepts, and that a broken connection never passes for a whole one.

Every test runs on OpenSSL's C interface and on the fallback, Python's `ssl` module.
"""

import asyncio
import datetime
import gc
import hashlib
import os
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import trustme
from cryptography import x509

import aiotensor
from aiotensor import TransportError
from aiotensor.drivers import retry
from aiotensor.drivers.net import openssl
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, model
from tests.support.web import Web

MODEL = model()
FILE = saved(MODEL)
AUTHORITY = trustme.CA()


@pytest.fixture(autouse=True, params=["openssl", "stdlib"])
def library(request, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    if request.param == "stdlib":
        monkeypatch.setattr(openssl, "find_library", lambda: None)
    elif not openssl.find_library():
        pytest.skip("OpenSSL 3 cannot be called here")
    return request.param


@pytest.fixture
def ca_file(tmp_path):
    AUTHORITY.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    return path


@pytest.fixture
def serve():
    """Starts a server with a certificate, by default a valid one."""

    def start(certificate=None, **settings):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        (certificate or AUTHORITY.issue_cert("127.0.0.1")).configure_cert(tls)
        for name, value in settings.items():
            setattr(tls, name, value)
        web = servers.enter_context(Web(tls))
        web.files["/model"] = FILE
        return web

    with ExitStack() as servers:
        yield start


@pytest.fixture
def load(ca_file):
    async def load(web, host="127.0.0.1", **options):
        url = f"{web.url.replace('127.0.0.1', host)}/model"
        return await aiotensor.load(url, storage_options={"ca_file": ca_file} | options)

    return load


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize(("host", "announced"), [("127.0.0.1", None), ("localhost", "localhost")])
async def test_a_trusted_server(serve, load, version, host, announced):
    names = []
    web = serve(
        AUTHORITY.issue_cert(host),
        maximum_version=version,
        sni_callback=lambda _, name, __: names.append(name),
    )
    assert_same(await load(web, host), MODEL)
    assert set(names) == {announced}


@pytest.mark.parametrize(
    ("host", "certificate", "cause"),
    [
        ("127.0.0.1", AUTHORITY.issue_cert("127.0.0.2"), "mismatch"),
        ("127.0.0.1", AUTHORITY.issue_cert("localhost"), "mismatch"),
        ("localhost", AUTHORITY.issue_cert("127.0.0.1"), "mismatch"),
        ("localhost", AUTHORITY.issue_cert("other.invalid"), "mismatch"),
        ("localhost", trustme.CA().issue_cert("localhost"), "issuer"),
        (
            "localhost",
            AUTHORITY.issue_cert("localhost", not_after=datetime.datetime(2020, 1, 1)),
            "expired",
        ),
    ],
)
async def test_a_wrong_certificate_gets_no_request(serve, load, host, certificate, cause):
    web = serve(certificate)
    with pytest.raises(TransportError, match=f"certificate was rejected.*{cause}") as caught:
        await load(web, host)
    assert not caught.value.retryable and not web.log


async def test_ca_file_replaces_the_default_certificates(serve, load, tmp_path, monkeypatch):
    other = trustme.CA()
    other.cert_pem.write_to_path(tmp_path / "default.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "default.pem"))
    web = serve(other.issue_cert("127.0.0.1"))
    assert_same(await load(web, ca_file=None), MODEL)
    with pytest.raises(TransportError, match="certificate was rejected"):
        await load(web)


async def test_a_ca_file_that_is_replaced_is_read_again(serve, load, ca_file):
    assert_same(await load(web := serve()), MODEL)
    trustme.CA().cert_pem.write_to_path(new := ca_file.with_suffix(".new"))
    os.replace(new, ca_file)
    with pytest.raises(TransportError, match="certificate was rejected"):
        await load(web)


@pytest.mark.parametrize("content", [None, b"", b"not a certificate"])
async def test_a_ca_file_that_cannot_be_used(serve, load, ca_file, content):
    ca_file.unlink() if content is None else ca_file.write_bytes(content)
    with pytest.raises(ValueError, match=r"ca_file .* cannot be used"):
        await load(serve())


async def test_a_server_that_does_not_speak_tls(web, load):
    web.url = web.url.replace("http:", "https:")
    with pytest.raises(TransportError, match="connection failed"):
        await load(web, retries=0)


async def test_a_cut_body_is_resumed(serve, load):
    def cut(request, data):
        request.body(data[: MIB + 77])
        if len(data) > MIB + 77:
            request.hang_up()

    web = serve()
    web.handler = lambda request: request.serve(send=lambda data: cut(request, data))
    assert_same(await load(web, retries=1), MODEL)
    assert web.sent_nbytes < len(FILE) * 1.02


async def test_a_forged_record_is_an_error_and_is_retried(serve, load):
    def forge(request, data):
        request.body(data[:MIB])
        if forged:
            return request.body(data[MIB:])
        forged.append(request.number)
        socket.socket.sendall(request.connection, b"\x17\x03\x03\x00\x20" + bytes(32))
        request.hang_up()

    web, forged = serve(), []
    web.files["/model"] = saved(state := blocks(1, 4 * MIB))
    web.handler = lambda r: r.serve(send=(lambda data: forge(r, data)) if r.is_data else None)
    assert_same(await load(web), state)
    assert forged


async def test_a_body_that_pauses_and_one_that_ends_with_the_connection(serve, load):
    def pausing(request):
        request.head(200, {"Connection": "close"})
        for part in (FILE[:5000], FILE[5000:]):
            time.sleep(0.25)
            request.body(part)

    web = serve()
    web.handler = pausing
    assert_same(await load(web, retries=0), MODEL)


async def test_a_stalled_body_times_out_or_is_cancelled(serve, load):
    web = serve()
    web.handler = lambda request: request.serve(send=request.stall if request.is_data else None)
    task = asyncio.create_task(load(web, timeout=3600))
    while not web.stalled.is_set():
        await asyncio.sleep(0.005)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    with pytest.raises(TransportError, match="no progress"):
        await load(web, timeout=0.3, retries=0)


async def test_a_stalled_handshake_times_out_or_is_cancelled():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/model"
        with pytest.raises(TransportError, match="no progress"):
            await aiotensor.load(url, storage_options={"timeout": 0.2, "retries": 0})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aiotensor.load(url, storage_options={"timeout": 3600}), 0.3)


async def test_connections_are_reused_and_replaced_when_closed(serve, ca_file):
    web = serve()
    options = {"storage_options": {"ca_file": ca_file, "retries": 0, "concurrency": 1}}
    async with aiotensor.Client() as client:
        for count in (1, 2):
            for _ in range(2):
                assert_same(
                    await aiotensor.load(f"{web.url}/model", client=client, **options), MODEL
                )
            assert len(web.connections) == count
            web.drop_connections()
            await asyncio.sleep(0.05)


async def test_a_range_takes_few_calls_into_openssl(serve, load, library, monkeypatch):
    """Each call hands over the GIL. Python's `ssl` makes one for every 16 KiB."""
    if library == "stdlib":
        pytest.skip("is about the C interface")
    functions, calls = openssl.find_library().blocking, []
    read = functions.BIO_read
    monkeypatch.setattr(functions, "BIO_read", lambda *args: calls.append(1) or read(*args))
    web = serve()
    web.files["/model"] = saved(state := blocks(1, 32 * MIB))
    assert_same(await load(web), state)
    assert 4 <= len(calls) < 100


FORKING = """
import os, sys, aiotensor
load = lambda: aiotensor.sync.verify(sys.argv[1], storage_options={"ca_file": sys.argv[2]})
load()
if not os.fork():
    os._exit(0 if load().checked else 1)
assert os.wait()[1] == 0 and load().checked
"""


def test_tls_works_after_a_fork(serve, ca_file, library):
    if library == "stdlib":
        pytest.skip("the script uses the library that it finds")
    subprocess.run([sys.executable, "-c", FORKING, f"{serve().url}/model", ca_file], check=True)


async def test_ssl_cert_dir_may_list_several_folders(serve, load, tmp_path, monkeypatch):
    subject = x509.load_pem_x509_certificate(AUTHORITY.cert_pem.bytes()).subject
    # OpenSSL finds a certificate by the hash of its subject, in lower case and without its header.
    digest = hashlib.sha1(b"".join(map(_canonical, subject.rdns))).digest()
    AUTHORITY.cert_pem.write_to_path(tmp_path / f"{digest[3::-1].hex()}.0")
    monkeypatch.setenv("SSL_CERT_DIR", f"{tmp_path / 'missing'}{os.pathsep}{tmp_path}")
    assert_same(await load(serve(), ca_file=None), MODEL)


def _canonical(part):
    lower = [x509.NameAttribute(field.oid, field.value.lower()) for field in part]
    return x509.Name(lower).public_bytes()[2:]


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_a_stopped_load_frees_its_tensors_without_the_collector(serve, load, is_cancelled):
    def held():
        views = [found for found in gc.get_objects() if type(found) is memoryview]
        return sum("released" not in repr(v) and not v.readonly and v.nbytes > MIB for v in views)

    web = serve()
    web.files["/model"] = saved(blocks(2, 8 * MIB))
    web.handler = lambda request: request.serve(send=request.stall if request.is_data else None)
    gc.collect()
    gc.disable()
    try:
        before = held()
        task = asyncio.create_task(load(web, timeout=3600 if is_cancelled else 2, retries=0))
        while not (web.stalled.is_set() or task.done()):
            await asyncio.sleep(0.005)
        if is_cancelled:
            task.cancel()
        with pytest.raises(asyncio.CancelledError if is_cancelled else TransportError):
            await task
        await asyncio.sleep(0.05)
        assert held() <= before
    finally:
        gc.enable()
