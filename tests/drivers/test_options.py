"""What a store says about a storage option that it does not have, or cannot use."""

import re
from pathlib import Path

import pytest

import aiotensor

MANUAL = (Path(__file__).parents[2] / "docs" / "stores.md").read_text()


@pytest.mark.parametrize(
    ("url", "some_options"),
    [
        ("model.aiot", {"direct_io", "concurrency"}),
        ("memory://model", set()),
        ("http://127.0.0.1:1/model", {"headers", "proxy", "ca_file"}),
        ("s3://bucket/model", {"part_nbytes", "endpoint_url", "requester_pays"}),
        ("redis://127.0.0.1:1/model", {"ttl", "ca_file"}),
        ("hf://org/repo", {"token", "endpoint", "proxy"}),
    ],
)
async def test_the_valid_options_are_listed_and_documented(url, some_options):
    with pytest.raises(TypeError, match="no storage option 'timeuot'; its options are") as caught:
        await aiotensor.load(url, storage_options={"timeuot": 1})
    listed = str(caught.value).partition("its options are ")[2].split(", ")
    assert set(listed) >= some_options | {"retries", "timeout"}
    assert set(listed) <= set(re.findall(r"`(\w+)`", MANUAL))


class WithOptions:
    def __init__(self, shelf=0, *, colour=None):
        pass


class WithoutOptions:
    pass


@pytest.mark.parametrize(
    ("factory", "listed"), [(WithOptions, "colour, retries, shelf"), (WithoutOptions, "retries")]
)
async def test_the_options_of_an_application_s_driver(factory, listed):
    aiotensor.register_driver("shelf", factory)
    with pytest.raises(TypeError, match=f"'color'; its options are {listed}$"):
        await aiotensor.load("shelf://model", storage_options={"color": "red"})


async def test_a_name_that_may_hold_a_secret_is_not_quoted():
    with pytest.raises(TypeError, match="its options are") as caught:
        await aiotensor.load("memory://model", storage_options={"token=hunter2": None})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"endpoint_url": "user:hunter2@127.0.0.1:1"},
        {"endpoint_url": "http://user:[hunter2]@127.0.0.1:1"},
        {"profile": "\x1b[2J"},
    ],
)
async def test_a_bad_s3_option_is_not_echoed_raw(options):
    with pytest.raises(ValueError) as caught:
        await aiotensor.load("s3://bucket/model", storage_options=options)
    assert "hunter2" not in str(caught.value) and str(caught.value).isprintable()
