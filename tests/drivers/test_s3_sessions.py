"""What S3 calls without a `Client` keep for one another, and when they must start afresh."""

import asyncio
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiotensor
from aiotensor import sync
from aiotensor.drivers.s3 import session
from harness.stores import BUCKET


@pytest.fixture
def url(minio, monkeypatch, name):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    return f"s3://{BUCKET}/{name}"


@pytest.fixture
def keys(url, monkeypatch):
    """The key ID and the secret that the server accepts, taken out of the environment."""
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    values = [os.environ[name] for name in names]
    for name in names:
        monkeypatch.delenv(name)
    return values


def test_calls_share_one_client_and_keep_no_thread_or_socket(url, minio, monkeypatch):
    created, create = [], session.Session._create_client

    def count(self, *args):
        created.append(self)
        return create(self, *args)

    monkeypatch.setattr(session.Session, "_create_client", count)
    threads = set(threading.enumerate())
    sync.save(0, url)
    descriptors = len(os.listdir("/dev/fd"))
    for value in range(3):  # each call has an event loop of its own
        sync.save(value, url)
        assert sync.load(url) == value
    assert len(created) == 1
    assert set(threading.enumerate()) <= threads and len(os.listdir("/dev/fd")) <= descriptors


def test_threads_with_different_secrets(url, keys):
    def succeeds(secret):
        options = {"access_key_id": keys[0], "secret_access_key": secret}
        try:
            return bool(sync.save(1, url, storage_options=options))
        except aiotensor.AccessError:
            return False

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(succeeds, [keys[1], "wrong"] * 8)) == [True, False] * 8


@pytest.mark.parametrize("source", ["environment", "config", "credentials", "process"])
async def test_a_changed_secret_takes_effect_at_once(url, keys, source, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def use(secret):
        if source == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys[0])
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        elif source == "process":
            output = {"Version": 1, "AccessKeyId": keys[0], "SecretAccessKey": secret}
            (tmp_path / "output").write_text(json.dumps(output))
            (tmp_path / "config").write_text(f"[default]\ncredential_process=cat {tmp_path}/output")
        else:
            text = f"[default]\naws_access_key_id={keys[0]}\naws_secret_access_key={secret}"
            (tmp_path / source).write_text(text)

    use(keys[1])
    await aiotensor.save(1, url)
    use(keys[1][::-1])
    with pytest.raises(aiotensor.AccessError):
        await aiotensor.load(url)
    use(keys[1])
    assert await asyncio.gather(aiotensor.load(url), aiotensor.load(url)) == [1, 1]
