"""How long each kind of failure is retried. The waits are added up, and not really waited."""

import asyncio
from types import SimpleNamespace

import pytest

import aiotensor
from aiotensor import TransportError
from aiotensor.drivers import retry
from harness.proxy import Proxy
from harness.servers import free_ports
from harness.stores import BUCKET
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.hub import Hub
from tests.support.samples import MIB, blocks

STATE = blocks(1)


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait between attempts."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(retry, "asyncio", SimpleNamespace(sleep=sleep))
    return waits


def error_document(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


@pytest.mark.parametrize("while_opening", [True, False])
@pytest.mark.parametrize(
    ("scheme", "status", "code"),
    [
        ("http", 429, ""),
        ("http", 503, ""),
        ("s3", 503, "SlowDown"),
        ("s3", 429, ""),
        ("s3", 400, "KMS.ThrottlingException"),
    ],
)
async def test_a_load_outlasts_throttling(web, waits, scheme, status, code, while_opening):
    def throttle(request):
        if sum(waits) < 59 and (while_opening or request.is_data):
            return request.reply(status, body=error_document(code))
        request.serve()

    web.files["/bucket/model"], web.handler = saved(STATE), throttle
    url = f"{web.url}/bucket/model" if scheme == "http" else "s3://bucket/model"
    options = {"endpoint_url": web.url} if scheme == "s3" else {}
    assert_same(await aiotensor.load(url, storage_options=options), STATE)
    assert sum(waits) >= 59


async def test_the_hub_can_throttle_too(waits):
    with Hub() as hub:
        hub.commit({"model.aiot": saved(STATE)})
        serve = hub.origin.handler
        hub.origin.handler = lambda r: r.reply(429) if sum(waits) < 59 else serve(r)
        options = {"endpoint": hub.url, "token": False}
        assert_same(await aiotensor.load("hf://org/repo", storage_options=options), STATE)
    assert sum(waits) >= 59


@pytest.mark.parametrize(
    ("mebibytes", "needle"),
    [(1, b"PUT "), (6, b"?uploads"), (6, b"partNumber=2"), (6, b"<CompleteMultipartUpload")],
)
async def test_a_save_outlasts_throttling(minio, waits, name, mebibytes, needle):
    def throttle(link, data):
        if needle in data[:4096] and sum(waits) < 59:
            return link.answer(503, "SlowDown")
        return data

    url, state = f"s3://{BUCKET}/{name}", blocks(mebibytes)
    with Proxy(minio.port) as proxy:
        proxy.on_request = throttle
        options = {"endpoint_url": f"http://{proxy.address}", "part_nbytes": 5 * MIB}
        await aiotensor.save(state, url, storage_options=options)
        assert_same(await aiotensor.load(url, storage_options=options), state)
    assert sum(waits) >= 59


@pytest.mark.parametrize("retry_after", [None, "0", "1"])
async def test_throttling_that_does_not_end_is_an_error(web, waits, retry_after):
    web.handler = lambda request: request.reply(503, {"Retry-After": retry_after})
    with pytest.raises(TransportError, match="503"):
        await aiotensor.load(f"{web.url}/model")
    assert 60 <= sum(waits) <= 70 and len(web.log) < 25


async def test_other_failures_amid_throttling_keep_their_own_retries(web, waits):
    statuses = [503] * 8 + [500] * 5
    web.files["/model"] = saved(STATE)
    web.handler = lambda r: r.reply(statuses.pop(0)) if statuses else r.serve()
    assert_same(await aiotensor.load(f"{web.url}/model"), STATE)


@pytest.mark.parametrize("retries", [0, 5, 20])
async def test_the_option_is_an_exact_count(web, waits, retries):
    web.handler = lambda request: request.reply(503)
    with pytest.raises(TransportError):
        await aiotensor.load(f"{web.url}/model", storage_options={"retries": retries})
    assert len(web.log) == retries + 1


@pytest.mark.parametrize("scheme", ["http", "s3", "hf", "redis"])
async def test_a_refused_connection_fails_soon(waits, scheme):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    url, options = {
        "s3": ("s3://bucket/model", {"endpoint_url": f"http://{address}"}),
        "hf": ("hf://org/repo/model", {"endpoint": f"http://{address}", "token": False}),
    }.get(scheme, (f"{scheme}://{address}/model", {}))
    with pytest.raises(TransportError):
        await aiotensor.load(url, storage_options=options)
    assert len(waits) == 5 and sum(waits) < 3.2


async def test_a_driver_reports_throttling_with_retry_after(store, waits):
    async def throttle(*_):
        if sum(waits) < 59:
            raise TransportError("busy", retryable=True, retry_after=0)

    await aiotensor.save(STATE, "test://model")
    store.before_read = throttle
    assert_same(await aiotensor.load("test://model"), STATE)
    assert sum(waits) >= 59
