"""What AWS and other S3 stores do that MinIO does not, imitated by a proxy or a scripted server."""

import socket
import threading
import time
from contextlib import aclosing

import pytest

import aiotensor
from aiotensor import AccessError, AlreadyExistsError, NotFoundError, StoreFullError, TransportError
from aiotensor.drivers import retry
from aiotensor.drivers.s3.api import ObjectPath, S3Api
from harness.proxy import Proxy
from harness.stores import BUCKET
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks
from tests.support.web import Request

STATE = blocks(1)
SMALL_PARTS = {"part_nbytes": 5 * MIB}


@pytest.fixture
def url(name):
    return f"s3://{BUCKET}/{name}"


@pytest.fixture
def proxy(minio, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy


@pytest.fixture
def s3(web, monkeypatch):
    """The scripted server as the S3 endpoint, with one object. It discards what is uploaded."""

    def discard_body(request):
        request.rfile.read(int(request.headers["Content-Length"]))
        request.do_GET()

    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    monkeypatch.setattr(Request, "do_PUT", discard_body, raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    web.files["/bucket/key"] = saved(STATE)
    return web


def error_document(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


def serve_or_store(request):
    request.reply(200, {"ETag": '"1"'}) if request.command == "PUT" else request.serve()


async def test_an_object_that_was_uploaded_in_aws_chunks(s3):
    s3.handler = lambda request: request.serve(headers={"Content-Encoding": "aws-chunked"})
    assert_same(await aiotensor.load("s3://bucket/key"), STATE)


@pytest.mark.parametrize("may_head_bucket", [True, False])
@pytest.mark.parametrize(
    ("status", "code"), [(400, "IllegalLocationConstraintException"), (301, "PermanentRedirect")]
)
async def test_a_region_that_only_head_bucket_names(s3, status, code, may_head_bucket):
    def in_cape_town(request):
        is_right = "af-south-1" in request.path + request.headers.get("Authorization", "")
        if request.command == "HEAD" and request.path == "/bucket":
            answer = (200 if may_head_bucket else 403) if is_right else status
            request.reply(answer, {"x-amz-bucket-region": "af-south-1"})
        elif is_right:
            serve_or_store(request)
        else:
            request.reply(status, body=error_document(code))

    s3.handler = in_cape_town
    assert_same(await aiotensor.load("s3://bucket/key"), STATE)
    await aiotensor.save(STATE, "s3://bucket/new")
    assert "af-south-1" in s3.log[-1][2]["Authorization"]


async def test_a_region_that_only_the_body_of_an_error_names(s3):
    """Garage does this, and ignores If-None-Match, so the HEAD alone protects the object."""

    def garage(request):
        if "/garage/s3/" not in request.headers["Authorization"]:
            fields = b"<Code>AuthorizationHeaderMalformed</Code><Region>garage</Region>"
            request.reply(400, body=b"<Error>%b</Error>" % fields)
        elif request.path.endswith("?location"):
            request.reply(200, body=b"<LocationConstraint>garage</LocationConstraint>")
        else:
            serve_or_store(request)

    s3.handler = garage
    with pytest.raises(AlreadyExistsError):
        await aiotensor.save(STATE, "s3://bucket/key", overwrite=False)


async def test_a_region_that_nothing_names(s3):
    s3.handler = lambda r: r.reply(400, body=error_document("IllegalLocationConstraintException"))
    with pytest.raises(TransportError, match="set region"):
        await aiotensor.load("s3://bucket/key")


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (412, "PreconditionFailed", AlreadyExistsError),
        (403, "AccessDenied", AccessError),
        (404, "NoSuchBucket", NotFoundError),
        (400, "InvalidPart", TransportError),
        (403, "QuotaExceeded", StoreFullError),
    ],
)
async def test_an_error_inside_a_200_is_the_same_error(proxy, url, status, code, error):
    for sent_status in (status, 200):
        # The fault fires once, so a retry would succeed.
        proxy.once(b"<CompleteMultipartUpload", lambda link, _, s=sent_status: link.answer(s, code))
        with pytest.raises(error) as caught:
            await aiotensor.save(blocks(6), url, overwrite=False, storage_options=SMALL_PARTS)
        assert type(caught.value) is error


@pytest.mark.parametrize(
    "document",
    [
        b'<?xml version="1.0"?>\n    %b' % error_document("AccessDenied"),
        b'  \n<?xml version="1.0"?>%b' % error_document("AccessDenied"),
        b'<Error xmlns="urn:s3"><Code>AccessDenied</Code></Error>',
    ],
)
async def test_the_forms_of_an_error_inside_a_200(s3, document):
    s3.handler = lambda r: r.reply(200, body=document) if r.command == "PUT" else r.reply(404)
    with pytest.raises(AccessError):
        await aiotensor.save(STATE, "s3://bucket/key")


@pytest.mark.parametrize("status", [502, 522])
async def test_a_gateway_s_error_page_is_retried(s3, status):
    page = b"<!DOCTYPE html><html><body><hr>Try later</body></html>"
    s3.handler = lambda r: r.reply(status, body=page) if r.number == 0 else serve_or_store(r)
    await aiotensor.save(STATE, "s3://bucket/key")
    s3.log.clear()
    assert_same(await aiotensor.load("s3://bucket/key"), STATE)


@pytest.mark.parametrize("key", ["model.aiot", "model.safetensors", "folder/", ""])
async def test_a_mistyped_bucket_is_named_as_the_cause(proxy, key):
    with pytest.raises(NotFoundError, match="the bucket does not exist"):
        await aiotensor.load(f"s3://modles/{key}")
    if "." in key:
        with pytest.raises(NotFoundError, match="the bucket does not exist"):
            await aiotensor.save(STATE, f"s3://modles/{key}")


async def test_a_missing_key_does_not_blame_the_bucket(proxy, url):
    with pytest.raises(NotFoundError) as caught:
        await aiotensor.load(url)
    assert "bucket" not in str(caught.value)


async def test_requester_pays(proxy, url):
    """MinIO charges nothing, but it checks the signatures, which cover the header."""

    def charge(link, data):
        is_request = data.startswith((b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /"))
        if is_request and b"\r\nx-amz-request-payer: requester\r\n" not in data[:4096].lower():
            return link.answer(403, "AccessDenied")
        return data

    proxy.on_request = charge
    options = SMALL_PARTS | {"requester_pays": True}
    await aiotensor.save(blocks(6), f"{url}/model.aiot", storage_options=options)
    assert_same(await aiotensor.load(url, storage_options=options), blocks(6))
    with pytest.raises(AccessError):
        await aiotensor.load(f"{url}/model.aiot")


@pytest.mark.parametrize(
    ("host", "style", "is_virtual"),
    [
        ("s3.us-gov-west-1.amazonaws.com", None, True),
        ("s3.dualstack.eu-west-1.amazonaws.com", None, True),
        ("s3.eu-west-1.amazonaws.com", "path", False),
        ("minio-123.eu-west-1.elb.amazonaws.com", None, False),
        ("ec2-1-2-3-4.compute-1.amazonaws.com", None, False),
        ("bucket.vpce-1a2b.s3.eu-west-1.vpce.amazonaws.com", None, False),
        ("bucket.vpce-1a2b.s3.eu-west-1.vpce.amazonaws.com", "virtual", True),
    ],
)
async def test_only_s3_s_own_hosts_default_to_virtual_addressing(host, style, is_virtual):
    """Signing is local, so this test sends nothing."""
    options = {"endpoint_url": f"https://{host}", "addressing_style": style}
    async with aclosing(S3Api(timeout=1, ca_file=None, proxy=None, **options)) as api:
        signed = await api.sign(ObjectPath("name", "key"))
    assert signed.startswith(f"https://name.{host}/key?" if is_virtual else f"https://{host}/name/")


async def test_a_store_that_never_says_100_continue(s3, monkeypatch, http_options):
    monkeypatch.setattr(Request, "handle_expect_100", lambda request: True)
    s3.handler = serve_or_store
    await aiotensor.save(STATE, "s3://bucket/key", storage_options=http_options | {"retries": 0})
    assert s3.log and not any("Expect" in headers for *_, headers in s3.log)


async def test_an_upload_that_drains_slowly_from_the_socket_s_buffer(url, http_options):
    """The kernel accepts all of the body at once, and needs twice the timeout to deliver it."""

    def read_slowly():
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            while (line := request.readline().lower()).strip():
                if line.startswith(b"content-length:"):
                    nbytes = int(line.split()[1])
            while nbytes and (data := request.read(min(nbytes, 16 << 10))):
                nbytes -= len(data)
                time.sleep(0.05)
            connection.sendall(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n')

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        listener.settimeout(30)
        server = threading.Thread(target=read_slowly)
        server.start()
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = http_options | {"endpoint_url": endpoint, "timeout": 1.5, "retries": 0}
        try:
            receipt = await aiotensor.save(STATE, url, storage_options=options)
        finally:
            server.join()
    assert receipt.nbytes > MIB


@pytest.mark.parametrize("sends_headers", [False, True])
async def test_a_reply_to_an_upload_that_stalls(s3, http_options, sends_headers):
    def stall(request):
        if request.command != "PUT":
            return request.reply(404)
        if sends_headers:
            request.head(200, {"Content-Length": 10})
        request.stall()

    s3.handler = stall
    options = http_options | {"timeout": 0.3, "retries": 0}
    with pytest.raises(TransportError, match="no progress"):
        await aiotensor.save(STATE, "s3://bucket/key", storage_options=options)
