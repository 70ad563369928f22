"""The HTTP driver against nginx and a scripted server: ranges, versions, redirects and faults."""

import asyncio
import base64
import collections
import gzip
import select
import socket
import ssl
import time
from email.utils import formatdate

import pytest
import safetensors.torch
import torch

import aiotensor
from aiotensor import AccessError, NotFoundError, SourceChangedError, TransportError
from aiotensor.drivers import retry
from harness import servers
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, model
from tests.support.web import Request, Web

MODEL = model()
FILE = saved(MODEL)
SIGNED = "/model?sig=a%2Fb%2Bc%7E%3A&secret=1"


@pytest.fixture
def load(web, http_options, monkeypatch):
    """Load from the scripted server. A URL that starts with "/" is a path on that server."""
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    web.files["/model"] = FILE

    async def load(url="/model", client=None, **storage_options):
        url = web.url + url if url.startswith("/") else url
        return await aiotensor.load(
            url, client=client, storage_options=http_options | storage_options
        )

    return load


@pytest.fixture
def cdn():
    """A second server, on another origin, to redirect to."""
    with Web() as server:
        server.files["/model"] = FILE
        yield server


def assert_no_secret(error):
    """Check that no error in the chain that a traceback would show contains "secret"."""
    while error:
        assert "secret" not in f"{error!s} {error!r}"
        error = error.__cause__ or (not error.__suppress_context__ and error.__context__)


@pytest.mark.parametrize("kind", ["url", "https_url", "gzip_url"])
async def test_nginx(nginx, http_options, kind):
    (nginx.root / "a b é.aiot").write_bytes(FILE)
    options = http_options | {"ca_file": nginx.ca_file}
    url = f"{getattr(nginx, kind)}/a b é.aiot"
    assert_same(await aiotensor.load(url, storage_options=options), MODEL)


async def test_an_unknown_certificate_is_not_retried(nginx, http_options):
    with pytest.raises(TransportError, match="certificate") as caught:
        await aiotensor.load(f"{nginx.https_url}/x", storage_options=http_options)
    assert not caught.value.retryable


async def test_each_byte_is_fetched_once_over_reused_connections(web, load):
    async with aiotensor.Client() as client:
        for _ in range(4):
            assert_same(await load(client=client), MODEL)
        assert web.sent_nbytes < 4 * (len(FILE) + 200_000)
        assert len(web.connections) <= len(web.log) / 4
        web.drop_connections()
        await asyncio.sleep(0.05)
        assert_same(await load(client=client), MODEL)
    headers = web.log[-1][2]
    assert headers["User-Agent"] == f"aiotensor/{aiotensor.__version__}"
    assert (headers["Accept-Encoding"], headers["If-Match"][0]) == ("identity", '"')


@pytest.mark.parametrize("state", [{}, {"a": torch.ones(30_000), "last": torch.empty(3, 0)}])
async def test_no_empty_range_is_requested(web, load, state):
    web.files["/model"] = saved(state)
    assert_same(await load(), state)
    assert all(first <= last for _, (first, last), _ in web.log)


async def test_requests_follow_bytes_not_tensors(web, load):
    web.files["/model"] = saved({str(n): torch.full((1024,), n * 1.0) for n in range(30_000)})
    assert (await load())["29999"][0] == 29_999
    assert len(web.log) < 40


def send_whole(request):
    request.reply(200, body=request.file)


def send_compressed(request):
    request.reply(200, {"Content-Encoding": "gzip"}, gzip.compress(request.file, 0))


def chunked(request):
    request.head(200, {"Transfer-Encoding": "chunked"})
    request.chunked(request.file)


def send_until_closed(request):
    request.head(200, {"Connection": "close"})
    request.body(request.file)


@pytest.mark.parametrize("handler", [send_whole, send_compressed, chunked, send_until_closed])
async def test_a_server_without_ranges_sends_its_body_once(web, load, handler):
    web.handler = handler
    assert_same(await load(), MODEL)
    assert len(web.log) == 1


@pytest.mark.parametrize(
    "handler",
    [
        lambda r: r.serve(
            headers={"Content-Length": None, "Transfer-Encoding": "chunked"}, send=r.chunked
        ),
        lambda r: r.serve(longest=700_001),
        lambda r: r.serve(headers={"Connection": "close"}),
        lambda r: r.serve(headers={"ETag": None}),
        lambda r: r.reply(412) if "If-Match" in r.headers else r.serve(headers={"ETag": 'W/"1"'}),
        lambda r: r.serve(headers={"Content-Range": "bytes 0-65535/*"} if r.range else {}),
        lambda r: send_whole(r) if r.is_data else r.serve(),
    ],
    ids=["chunked", "short", "closing", "no etag", "weak etag", "no total", "stops ranging"],
)
async def test_unusual_but_valid_servers(web, load, handler):
    web.handler = handler
    assert_same(await load(), MODEL)


async def test_an_object_stored_compressed(web, load):
    web.files["/model"] = gzip.compress(FILE, 0)
    web.handler = lambda request: request.serve(headers={"Content-Encoding": "gzip"})
    assert_same(await load(), MODEL)


async def test_an_empty_object(web, load):
    web.files["/model"] = b""
    with pytest.raises(aiotensor.FormatError, match="empty"):
        await load()


@pytest.mark.parametrize(
    "headers",
    [{"Content-Range": "bytes 1-5/99"}, {"Content-Range": None}, {"Content-Encoding": "gzip"}],
)
async def test_a_wrong_range_is_never_used(web, load, headers):
    web.handler = lambda request: request.serve(headers=headers if request.is_data else {})
    with pytest.raises(TransportError):
        await load()


@pytest.mark.parametrize(
    "serve",
    [
        lambda r: r.serve(),
        lambda r: r.serve(conditional=False),
        lambda r: r.serve(
            headers={"ETag": None, "Last-Modified": formatdate(1e9 * bool(r.number))}
        ),
        lambda r: r.reply(200, {"ETag": '"new"'}, r.file) if r.number else r.serve(),
        lambda r: r.reply(404) if r.number else r.serve(),
    ],
    ids=["412", "etag", "date", "200", "deleted"],
)
async def test_an_object_replaced_by_one_of_equal_size(web, load, serve):
    old, new = (safetensors.torch.save(model(seed)) for seed in (0, 1))

    def replace(request):
        web.files["/model"] = new if request.number else old
        serve(request)

    web.handler = replace
    with pytest.raises(SourceChangedError):
        await load()


@pytest.mark.parametrize("start", [SIGNED, "/redirect"])
async def test_a_signed_url_is_sent_byte_for_byte(web, load, start):
    def handler(request):
        if request.path == "/redirect":
            return request.reply(302, {"Location": SIGNED})
        request.serve() if request.path == SIGNED else request.reply(403)

    web.handler = handler
    assert_same(await load(start), MODEL)
    assert [path for path, _, _ in web.log].count("/redirect") <= 1


async def test_secrets_stay_on_their_host(web, cdn, load):
    web.handler = lambda request: request.reply(307, {"Location": f"{cdn.url}/model"})
    url = web.url.replace("://", "://me:p%40ss@") + "/model"
    assert_same(await load(url, headers={"X-Key": "secret"}), MODEL)
    [(_, _, origin_headers)] = web.log
    assert origin_headers["X-Key"] == "secret"
    assert origin_headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert not any("X-Key" in sent or "Authorization" in sent for _, _, sent in cdn.log)


async def test_a_redirect_target_that_expires_after_three_requests(web, cdn, load):
    cdn.files["/model"] = saved(blocks(40))
    uses = collections.Counter()

    def expiring(request):
        with cdn.lock:
            uses[request.path] += 1
            expired = uses[request.path] > 3
        request.reply(403) if expired else request.serve()

    web.handler = lambda r: r.reply(302, {"Location": f"{cdn.url}/model?secret={r.number}"})
    cdn.handler = expiring
    async with aiotensor.Client(max_inflight_bytes=32 * MIB) as client:
        assert_same(await load(client=client, retries=0), blocks(40))
    assert len(web.log) > 10

    cdn.handler = lambda request: request.reply(403) if request.is_data else request.serve()
    with pytest.raises(AccessError) as caught:
        await load()
    assert_no_secret(caught.value)


async def test_a_redirect_signed_for_one_range_is_resolved_without_one(web, cdn, load):
    web.handler = lambda r: r.reply(302, {"Location": f"{cdn.url}/model?{r.headers['Range']}"})
    cdn.handler = lambda r: (
        r.serve() if r.path.split("?")[1] in ("None", r.headers["Range"]) else r.reply(403)
    )
    assert_same(await load(), MODEL)
    assert len(web.log) == 2


@pytest.mark.parametrize("location", ["/model", "file:///etc/passwd", "http://[secret"])
async def test_bad_redirects(web, load, location):
    web.handler = lambda request: request.reply(302, {"Location": location})
    with pytest.raises(TransportError, match="redirect") as caught:
        await load()
    assert_no_secret(caught.value)


async def test_a_slow_body_that_makes_progress_does_not_time_out(web, load):
    def drip(request, data):
        for start in range(0, 1000, 100):
            request.body(data[start : start + 100])
            time.sleep(0.1)
        request.body(data[1000:])

    web.handler = lambda r: r.serve(send=(lambda data: drip(r, data)) if r.is_data else None)
    assert_same(await load(timeout=0.6, retries=0), MODEL)


@pytest.mark.parametrize("handler", [Request.stall, lambda r: r.serve(send=r.stall)])
async def test_a_stall_is_retried_and_then_an_error(web, load, handler):
    web.handler = handler
    with pytest.raises(TransportError, match="no progress") as caught:
        await load(SIGNED, timeout=0.1, retries=2)
    assert len(web.log) == 3
    assert_no_secret(caught.value)


@pytest.mark.parametrize("reset", [False, True])
async def test_an_interrupted_body_is_resumed(web, load, reset):
    def cut(request, data):
        request.body(data[:MIB])
        if len(data) > MIB:
            request.hang_up(reset=reset)

    web.handler = lambda request: request.serve(send=lambda data: cut(request, data))
    assert_same(await load(retries=1), MODEL)
    assert web.sent_nbytes < len(FILE) * (1.5 if reset else 1.02)


async def test_an_interrupted_download_without_ranges_starts_over(web, load):
    def cut_once(request):
        request.head(200, {"Content-Length": len(FILE)})
        request.body(FILE if request.number else FILE[: 3 * MIB])
        request.hang_up()

    web.handler = cut_once
    assert_same(await load(), MODEL)
    assert len(web.log) == 2


async def test_503_is_retried(web, load):
    web.handler = lambda r: r.reply(503) if r.number in (0, 1, 3, 4) else r.serve()
    assert_same(await load(), MODEL)


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_obeyed(web, load, monkeypatch, as_date):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    value = formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    web.handler = lambda r: r.serve() if r.number else r.reply(429, {"Retry-After": value})
    assert_same(await load(), MODEL)
    assert 90 < max(waits) <= 100


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, AccessError), (403, AccessError), (404, NotFoundError), (418, TransportError)],
)
async def test_client_errors_are_not_retried(web, load, status, error):
    web.handler = lambda request: request.reply(status, body=b"secret")
    with pytest.raises(error, match=rf"{web.url}/model: .*{status}") as caught:
        await load(web.url.replace("://", "://me:secret@") + SIGNED)
    assert len(web.log) == 1
    assert_no_secret(caught.value)


async def test_an_unreachable_server(load):
    with pytest.raises(TransportError, match="connection failed") as caught:
        await load(f"http://127.0.0.1:{servers.free_ports(1)[0]}{SIGNED}")
    assert_no_secret(caught.value)


@pytest.mark.parametrize("headers", [{"X-Key": "secret\r\nEvil: 1"}, {"a b": "1"}, {"Range": "1"}])
async def test_headers_cannot_inject(web, load, headers):
    with pytest.raises(ValueError, match="header") as caught:
        await load(headers=headers)
    assert_no_secret(caught.value)
    assert not web.log


async def test_cancelling_a_stalled_load(web, load):
    web.handler = lambda request: request.serve(send=request.stall if request.is_data else None)
    task = asyncio.create_task(load(timeout=3600))
    while not web.stalled.is_set():
        await asyncio.sleep(0.005)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_proxy_from_the_option_and_the_environment(web, load, monkeypatch):
    origin = f"http://127.0.0.1:{servers.free_ports(1)[0]}/model"
    assert_same(await load(origin, proxy=web.url), MODEL)
    monkeypatch.setenv("http_proxy", web.url)
    with pytest.raises(TransportError):  # no_proxy covers it
        await load(origin)
    monkeypatch.setenv("no_proxy", "")
    assert_same(await load(origin), MODEL)
    assert {path for path, _, _ in web.log} == {origin}


async def test_https_through_a_tunnel(web, load, nginx, monkeypatch):
    def tunnel(request):
        request.close_connection = True
        with socket.create_connection(("127.0.0.1", int(request.path.split(":")[1]))) as upstream:
            request.head(200, {})
            peer = {upstream: request.connection, request.connection: upstream}
            while data := (ready := select.select(peer, [], [])[0][0]).recv(MIB):
                peer[ready].sendall(data)

    monkeypatch.setattr(Request, "do_CONNECT", tunnel, raising=False)
    (nginx.root / "tunnelled").write_bytes(FILE)
    loaded = await load(f"{nginx.https_url}/tunnelled", proxy=web.url, ca_file=nginx.ca_file)
    assert_same(loaded, MODEL)
    assert web.connections


async def test_https_never_redirects_to_plain_http(web, load, tmp_path):
    certificates = servers.Certificates.make(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.chain, certificates.key)
    with Web(tls) as secure:
        secure.handler = lambda request: request.reply(302, {"Location": f"{web.url}/model"})
        with pytest.raises(TransportError, match="plain HTTP"):
            await load(f"{secure.url}/model", ca_file=certificates.ca)
    assert not web.log


async def test_early_hints_are_skipped(web, http_options):
    def hint_first(request):
        request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" * 2)
        request.serve()

    web.files["/hinted"], web.handler = saved(model()), hint_first
    assert_same(await aiotensor.load(f"{web.url}/hinted", storage_options=http_options), model())
