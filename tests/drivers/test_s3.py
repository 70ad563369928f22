"""The S3 driver against MinIO, with a proxy in between to inject faults."""

import asyncio
import json
import subprocess
import sys
from contextlib import aclosing

import botocore.session
import pytest
import torch

import aiotensor
from aiotensor.drivers.s3 import parts
from aiotensor.drivers.s3.api import ObjectPath, S3Api
from harness import stores
from harness.proxy import Proxy, lose_reply
from harness.servers import free_ports
from harness.stores import BUCKET
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, model
from tests.support.stores import open_uploads

SMALL_PARTS = {"part_nbytes": 5 * MIB}


@pytest.fixture
def url(minio, monkeypatch, name):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    return f"s3://{BUCKET}/{name}"


@pytest.fixture
def proxy(url, minio, monkeypatch):
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy


@pytest.mark.parametrize("key", ["a b+c", "50%25?x#y.safetensors", "é/~(1)&="])
async def test_a_key_is_taken_literally(minio, url, name, key, http_options):
    receipt = await aiotensor.save(model(), f"{url}/{key}")
    assert receipt.url == f"{url}/{key}"
    assert minio.client.head_object(Bucket=BUCKET, Key=f"{name}/{key}")["ContentLength"] > 12 * MIB
    assert_same(await aiotensor.load(receipt.url, storage_options=http_options), model())


async def test_each_failure_has_its_error(url):
    await aiotensor.save({}, url)
    unreachable = {"endpoint_url": f"http://127.0.0.1:{free_ports(1)[0]}", "retries": 1}
    for target, options, error in [
        ("s3://no-such-bucket/key", {}, aiotensor.NotFoundError),
        (
            url,
            {"access_key_id": "dummy-key", "secret_access_key": "hunter2"},
            aiotensor.AccessError,
        ),
        (url, {"anonymous": True}, aiotensor.AccessError),
        (url, unreachable, aiotensor.TransportError),
    ]:
        for call in (aiotensor.load, lambda *args, **more: aiotensor.save({}, *args, **more)):
            with pytest.raises(error, match=target) as raised:
                await call(target, storage_options=options)
            assert "hunter2" not in str(raised.value) and "X-Amz" not in str(raised.value)
    with pytest.raises(aiotensor.NotFoundError):
        await aiotensor.load(f"{url}-missing")
    with pytest.raises(ValueError, match="storage_options") as raised:
        await aiotensor.load("s3://key:hunter2@bucket/key")
    assert "hunter2" not in str(raised.value)


async def test_without_credentials(url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(aiotensor.AccessError, match="anonymous"):
        await aiotensor.load(url)


async def test_a_public_bucket_that_cannot_be_listed(minio, url, name):
    minio.client.create_bucket(Bucket=name)
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{name}/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    minio.client.put_bucket_policy(Bucket=name, Policy=policy)
    await aiotensor.save(model(), f"s3://{name}/v1/model.aiot")
    loaded = await aiotensor.load(f"s3://{name}/v1/", storage_options={"anonymous": True})
    assert_same(loaded, model())


async def test_a_profile_with_temporary_credentials(minio, url, monkeypatch, tmp_path):
    sts = botocore.session.Session().create_client("sts", endpoint_url=minio.url)
    keys = sts.assume_role(RoleArn="arn:aws:iam::0:role/any", RoleSessionName="test")["Credentials"]
    sts.close()
    (tmp_path / "config").write_text(
        f"[profile work]\nendpoint_url={minio.url}\naws_access_key_id={keys['AccessKeyId']}\n"
        f"aws_secret_access_key={keys['SecretAccessKey']}\naws_session_token={keys['SessionToken']}"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    await aiotensor.save(model(), url, storage_options={"profile": "work"})
    assert_same(await aiotensor.load(url, storage_options={"profile": "work"}), model())
    with pytest.raises(ValueError, match="nobody"):
        await aiotensor.load(url, storage_options={"profile": "nobody"})


async def test_a_private_ca_in_another_region(tmp_path, monkeypatch):
    with stores.minio(tmp_path, secure=True, region="eu-west-3") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        url = f"s3://{BUCKET}/model"
        with pytest.raises(aiotensor.TransportError, match="certificate"):
            await aiotensor.load(url)
        with pytest.raises(aiotensor.TransportError, match="certificate"):
            await aiotensor.save({}, url)
        await aiotensor.save(
            model(), url, storage_options={"ca_file": server.ca_file, **SMALL_PARTS}
        )
        monkeypatch.setenv("AWS_CA_BUNDLE", str(server.ca_file))
        assert_same(await aiotensor.load(url), model())


async def test_virtual_addressing(web):
    """The requests go through a proxy, because the bucket's host name does not resolve."""
    web.files["/key"] = saved(model())
    options = {"endpoint_url": "http://s3.test", "addressing_style": "virtual", "proxy": web.url}
    assert_same(await aiotensor.load("s3://bucket/key", storage_options=options), model())
    assert all(path.startswith("http://bucket.s3.test/key?") for path, *_ in web.log)


async def test_checksum_trailers_are_not_sent(proxy, url):
    sent = proxy.once(b"x-amz-checksum", lambda link, data: data)
    await aiotensor.save(model(), url, storage_options=SMALL_PARTS)
    assert not sent.is_set()


async def test_a_read_is_signed_again_when_its_credentials_expire(proxy, url):
    await aiotensor.save(model(), url)
    async with aiotensor.open(url, storage_options={"retries": 0}) as checkpoint:
        expired = proxy.once(b"GET ", lambda link, _: link.answer(400, "ExpiredToken"))
        assert_same(await checkpoint.get("embed"), model()["embed"])
    assert expired.is_set()


@pytest.mark.parametrize(
    ("needle", "fault"),
    [
        (b"?uploads", lambda link, _: link.answer(503, "SlowDown")),
        (b"partNumber=2", lambda link, _: link.cut()),
        (b"partNumber=2", lambda link, _: link.stall()),
        (b"<CompleteMultipartUpload", lose_reply),
    ],
)
async def test_a_save_survives_a_fault(minio, proxy, url, name, needle, fault):
    fired = proxy.once(needle, fault)
    await aiotensor.save(
        model(), url, overwrite=False, storage_options=SMALL_PARTS | {"timeout": 1}
    )
    assert fired.is_set() and not open_uploads(minio.client, name)
    assert_same(await aiotensor.load(url), model())


async def test_the_check_after_a_lost_reply_is_retried(proxy, url):
    faults = [(b"<CompleteMultipartUpload", lose_reply), (b"HEAD ", lambda link, _: link.cut())]

    def inject_in_order(link, data):
        if faults and faults[0][0] in data[:4096]:
            return faults.pop(0)[1](link, data)
        return data

    proxy.on_request = inject_in_order
    await aiotensor.save(model(), url, overwrite=False, storage_options=SMALL_PARTS)
    assert not faults
    assert_same(await aiotensor.load(url), model())


async def test_a_save_that_is_cancelled_while_a_part_stalls(minio, proxy, url, name):
    await aiotensor.save({"old": torch.ones(1)}, url)
    proxy.once(b"partNumber=2", lambda link, _: link.stall())
    saving = asyncio.create_task(aiotensor.save(blocks(40), url, storage_options=SMALL_PARTS))
    await asyncio.to_thread(proxy.stalled.wait)
    assert open_uploads(minio.client, name)
    saving.cancel()
    await asyncio.wait([saving])
    assert not open_uploads(minio.client, name)
    assert list(await aiotensor.load(url)) == ["old"]


async def test_parts_stay_within_the_budget(url, monkeypatch):
    capacities, initialize = [], parts.PartBuffer.__init__

    def record_capacity(self, capacity):
        capacities.append(capacity)
        initialize(self, capacity)

    monkeypatch.setattr(parts.PartBuffer, "__init__", record_capacity)
    async with aiotensor.Client(max_inflight_bytes=24 * MIB) as client:
        await aiotensor.save(blocks(60), url, client=client)
        assert capacities == [5 * MIB] * 2
        await asyncio.gather(*(aiotensor.save(blocks(8), url, client=client) for _ in range(6)))


@pytest.mark.parametrize("size", [200 * 10**9, 5 << 40])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_huge_upload_fits_the_parts_allowed(size, is_known):
    sizes = parts.PartSizes.plan(size if is_known else None, 128 * MIB, None)
    all_parts = [sizes.nbytes(number) for number in range(1, 10_001)]
    assert sum(all_parts) >= size
    assert 5 * MIB <= min(all_parts) <= max(all_parts) <= 5 << 30
    assert len(set(all_parts[: 10_000 if is_known else 5000])) == 1


def test_a_missing_extra_says_what_to_install():
    script = (
        "import sys, aiotensor; sys.modules['aiobotocore'] = None; aiotensor.sync.load('s3://a/b')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'aiotensor[s3]'" in result.stderr


@pytest.mark.parametrize(
    ("bucket", "start"),
    [("plain", "plain.s3.af-south-1.amazonaws.com/"), ("a.b", "s3.af-south-1.amazonaws.com/a.b/")],
)
async def test_aws_urls_are_signed_for_their_region(bucket, start):
    """Signing is local, so this test sends nothing to AWS."""
    endpoint = "https://s3.af-south-1.amazonaws.com"
    api = S3Api(timeout=1, ca_file=None, proxy=None, endpoint_url=endpoint, region="af-south-1")
    async with aclosing(api):
        assert (await api.sign(ObjectPath(bucket, "key"))).startswith(f"https://{start}key?")


async def test_upload_checksums_when_asked_for(proxy, url, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    listed = proxy.once(b"<ChecksumCRC32>", lambda link, data: data)
    await aiotensor.save(model(), url, storage_options=SMALL_PARTS)
    assert listed.is_set()
    assert_same(await aiotensor.load(url), model())


async def test_a_conflict_is_not_taken_for_an_existing_object(proxy, url):
    proxy.once(b"PUT ", lambda link, _: link.answer(409, "ConditionalRequestConflict"))
    await aiotensor.save({"new": 1}, url, overwrite=False)
    assert await aiotensor.load(url) == {"new": 1}


async def test_an_endpoint_that_is_not_s3(proxy, url):
    proxy.once(b"PUT ", lambda link, _: link.answer(200, "Welcome"))
    with pytest.raises(aiotensor.TransportError):
        await aiotensor.save({}, url, storage_options={"retries": 0})
    with pytest.raises(TypeError, match="s3:// has no storage option 'endpoint'"):
        await aiotensor.load(url, storage_options={"endpoint": "x"})
