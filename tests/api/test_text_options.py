"""Sizes and keys that are given as text."""

import io
import traceback
from contextlib import aclosing

import pytest
import torch

import aiotensor
from aiotensor.cli import main
from aiotensor.core.sizes import parse_size
from aiotensor.drivers.redis.driver import RedisDriver
from aiotensor.drivers.s3.driver import S3Driver
from tests.support.compare import assert_same

STATE = {"a": torch.ones(250), "b": torch.zeros(250)}


def test_units():
    sizes = {"5GB": 5 * 10**9, "2GiB": 2 << 30, "4.1 gb": 41 * 10**8, "1.5Ki": 1536, "12": 12}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("size", ["", "GB", "-1MB", "1e9", "5 gigs", "0GB", "0.1B", 1.5, True])
def test_a_wrong_size_is_refused_by_name(size):
    with pytest.raises(ValueError if isinstance(size, str) else TypeError, match="max_inflight"):
        aiotensor.sync.Client(max_inflight_bytes=size)


@pytest.mark.parametrize(("size", "shards"), [("1kB", 2), ("1.9KiB", 2), ("2kB", 1)])
async def test_the_size_of_shards(tmp_path, size, shards):
    await aiotensor.save(STATE, tmp_path / "a.aiot", max_shard_bytes=size)
    await aiotensor.convert(tmp_path / "a.aiot", tmp_path / "b.aiot", max_shard_bytes=size)
    await aiotensor.save(STATE, tmp_path / "c.aiot", max_shard_bytes=parse_size(size))
    counts = {len(list(tmp_path.glob(f"{name}*"))) for name in "abc"}
    assert len(counts) == 1 and (counts == {3}) == (shards == 2)


async def test_the_sizes_of_clients_stores_and_passphrases(tmp_path):
    options = {"max_inflight_bytes": "2MiB", "cache_dir": tmp_path, "cache_bytes": "1GB"}
    async with aiotensor.Client(**options) as client:
        assert client._resources.budget.limit == 2 << 20
    assert aiotensor.Passphrase("text", memory_bytes="1MiB")._memory_nbytes == 1 << 20
    async with aclosing(RedisDriver(chunk_nbytes="4kB")) as driver:
        assert driver._chunk_nbytes == 4000
    with pytest.raises(ValueError, match="at most 512 MiB"):
        RedisDriver(chunk_nbytes="1GB")
    with pytest.raises(ValueError, match="from 5 MiB"):
        S3Driver(part_nbytes="5MB")


async def test_the_text_from_keygen_is_a_key(path):
    key_file = path.with_name("key")
    assert main(["keygen", str(key_file)]) == 0
    text, other = key_file.read_text(), aiotensor.generate_key()
    await aiotensor.save(STATE, path, key=text)
    for key in (bytes.fromhex(text), text.strip().upper(), [other.hex(), f"\ufeff{text}"]):
        assert_same(await aiotensor.load(path, key=key), STATE)
    await aiotensor.rekey(path, key=text, new_key=(other.hex(),))
    assert_same(await aiotensor.load(path, key=other), STATE)


@pytest.mark.parametrize("text", ["hunter2", "ab" * 16, "ab" * 33, "ab " * 32, "xy" * 32])
async def test_other_text_is_refused_without_being_shown(text):
    with pytest.raises(TypeError, match=r"aiotensor\.Passphrase") as raised:
        await aiotensor.save(STATE, io.BytesIO(), key=[text])
    assert text not in "".join(traceback.format_exception(raised.value))
