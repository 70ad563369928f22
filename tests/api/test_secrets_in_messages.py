"""No traceback shows the secret of a malformed URL or option, or a raw control character."""

import traceback
from collections import OrderedDict

import pytest
import torch

import aiotensor

HOST = "127.0.0.1:1"
SECRET = "hunter2"


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"redis://:[{SECRET}]@{HOST}/m", {}),
        (f"redis://:{SECRET}\u2100@{HOST}/m", {}),
        (f"redis://{HOST}/m?password={SECRET}", {}),
        (f"file://user:[{SECRET}]@{HOST}/m", {}),
        (f"http://127.0.0.1:bad/m?u=a@b&sig={SECRET}", {}),
        (f"http://{HOST}/{SECRET}@{HOST}/m", {}),
        (f"http://127.0.0.1:{SECRET}/m", {}),
        (f'"http://{HOST}/m?sig={SECRET}"', {}),
        (f"\ufeffhttp://{HOST}/m?sig={SECRET}", {}),
        (f"<http://{HOST}/m?sig={SECRET}>", {}),
        (f"http://{HOST}/m", {"headers": {f"Authorization: Bearer {SECRET}": ""}}),
        (f"http://{HOST}/m", {f"token={SECRET}": ""}),
        (f"http://{HOST}/m", {"proxy": f"http://user:[{SECRET}]@{HOST}"}),
        ("s3://bucket/m", {"endpoint_url": f"user:{SECRET}@{HOST}"}),
    ],
)
async def test_a_malformed_url_or_option(url, options):
    options = {"retries": 0, **options}
    for call in (
        lambda: aiotensor.load(url, storage_options=options),
        lambda: aiotensor.save(torch.ones(1), url, max_shard_bytes=1, storage_options=options),
    ):
        with pytest.raises((ValueError, TypeError, aiotensor.AiotensorError)) as raised:
            await call()
        assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", [f"{HOST}/m?sig={SECRET}", f"user:{SECRET}@{HOST}/m\x1b"])
async def test_a_url_without_its_scheme(url):
    with pytest.raises(aiotensor.NotFoundError) as raised:
        await aiotensor.load(url)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


async def test_a_control_character_in_a_name(path):
    state_dict = OrderedDict(a=1)
    state_dict._metadata = {"a": torch.ones(1)}
    for value in (state_dict, object(), {1.5: 0}):
        with pytest.raises(TypeError) as raised:
            await aiotensor.save({"\x1b[2J": value}, path)
        assert "\x1b" not in str(raised.value)
