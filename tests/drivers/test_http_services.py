"""The habits of particular web servers and CDNs, imitated by a scripted server."""

import gzip
from functools import partial

import pytest

import aiotensor
from aiotensor.drivers import retry
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import blocks

STATE = blocks(2)
FILE = saved(STATE)


@pytest.fixture
def load(web, http_options, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    web.files["/model"] = FILE
    return partial(aiotensor.load, f"{web.url}/model", storage_options=http_options)


@pytest.mark.parametrize("label", ["aws-chunked", "AWS-Chunked, identity", "utf-8"])
async def test_a_content_coding_that_is_only_a_label(web, load, label):
    web.handler = lambda request: request.serve(headers={"Content-Encoding": label})
    assert_same(await load(), STATE)
    assert all(sent_range for _, sent_range, _ in web.log)


@pytest.mark.parametrize("codings", ["gzip,aws-chunked", "aws-chunked, gzip"])
async def test_compression_beside_a_label(web, load, codings):
    web.files["/model"] = gzip.compress(FILE, 0)
    web.handler = lambda request: request.serve(headers={"Content-Encoding": codings})
    assert_same(await load(), STATE)


@pytest.mark.parametrize("status", [520, 521, 522, 523, 524])
async def test_cloudflare_s_errors_are_retried(web, load, status):
    web.handler = lambda r: r.reply(status) if r.number in (0, 2) else r.serve()
    assert_same(await load(), STATE)


@pytest.mark.parametrize("status", [403, 498, 618])
async def test_an_expired_redirect_is_resolved_again(web, status):
    def redirect_and_check(request):
        if request.path == "/release":
            return request.reply(302, {"Location": valid})
        request.serve() if request.path == valid else request.reply(status)

    web.files["/model"], web.handler, valid = FILE, redirect_and_check, "/model?token=1"
    async with aiotensor.open(f"{web.url}/release", storage_options={"retries": 0}) as checkpoint:
        valid = "/model?token=2"
        for name, tensor in STATE.items():
            assert_same(await checkpoint.get(name), tensor)


async def test_an_expired_url_that_cannot_be_renewed(web, load):
    web.handler = lambda request: request.reply(618)
    with pytest.raises(aiotensor.AccessError, match="expired"):
        await load()


def serve_with_200(request, **how):
    head = request.head
    request.head = lambda status, headers: head(200, headers)
    try:
        request.serve(**how)
    finally:
        del request.head  # the same object serves the connection's next request


@pytest.mark.parametrize(
    "handler",
    [
        serve_with_200,
        partial(serve_with_200, longest=300_001),
        lambda r: serve_with_200(r) if r.is_data else r.serve(),
        lambda r: serve_with_200(
            r, headers={"Content-Length": None, "Transfer-Encoding": "chunked"}, send=r.chunked
        ),
    ],
    ids=["always", "short", "later", "chunked"],
)
async def test_a_range_with_the_status_200(web, load, handler):
    web.handler = handler
    assert_same(await load(), STATE)
    assert web.sent_nbytes < len(FILE) + 200_000


@pytest.mark.parametrize(
    "content_range", [f"bytes 0-65535/{len(FILE)}", f"bytes 0-{len(FILE) - 1}/{len(FILE)}"]
)
async def test_a_whole_body_with_a_content_range(web, load, content_range):
    web.handler = lambda request: request.reply(200, {"Content-Range": content_range}, FILE)
    assert_same(await load(), STATE)
    assert len(web.log) == 1


async def test_a_wrong_range_with_the_status_200_is_never_used(web, load):
    headers = {"Content-Range": f"bytes 0-65535/{len(FILE)}"}
    web.handler = lambda request: request.reply(200, headers, FILE[:65536])
    with pytest.raises(aiotensor.TransportError, match="another range"):
        await load()
