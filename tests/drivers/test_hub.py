"""The hf:// driver against a mock of the Hugging Face hub, and with one real model."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import torch

import aiotensor
from harness.stores import BUCKET
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.hub import Hub
from tests.support.samples import model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for variable in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(variable, raising=False)
        yield hub


def sharded(value):
    """Return the files of a checkpoint with two shards, whose tensors both hold `value`."""
    files = {f"{name}.safetensors": saved({name: torch.tensor(value)}) for name in "ab"}
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    return files | {"model.safetensors.index.json": json.dumps(index).encode()}


async def test_a_real_model_goes_from_the_hub_to_s3_to_redis_to_a_file(
    minio, redis_server, path, name
):
    cached = huggingface_hub.hf_hub_download(MINILM, "model.safetensors")
    expected = dict(sorted(safetensors.torch.load_file(cached).items()))
    state = await aiotensor.load(f"hf://{MINILM}")
    assert_same(dict(sorted(state.items())), expected)
    async with aiotensor.Client(storage_options={"s3://": {"endpoint_url": minio.url}}) as client:
        for url in (f"s3://{BUCKET}/{name}", f"{redis_server.url}/{name}", path):
            await aiotensor.save(state, url, client=client)
            state = await aiotensor.load(url, client=client)
            assert_same(dict(sorted(state.items())), expected)


@pytest.mark.parametrize(
    ("address", "ref", "file"),
    [
        ("org/repo", "main", "model.safetensors"),
        ("models/org/repo/", "main", "adapter_model.safetensors"),
        ("org/repo@v1/unet", "v1", "unet/diffusion_pytorch_model.safetensors"),
        ("org/repo@refs/pr/3/a b#.aiot", "refs/pr/3", "a b#.aiot"),
        ("org/repo@team%2Fdraft", "team/draft", "model.aiot"),
    ],
)
async def test_the_weights_are_found(hub, address, ref, file):
    hub.commit({file: saved(model()), "config.json": b"{}"}, ref)
    assert_same(await aiotensor.load(f"hf://{address}"), model())
    assert len(hub.origin.log) <= 5
    assert not any(sent_range for _, sent_range, _ in hub.origin.log)


@pytest.mark.parametrize("can_list", [True, False])
@pytest.mark.parametrize("path", ["", "/model.safetensors.index.json"])
async def test_all_shards_come_from_one_commit(hub, can_list, path):
    hub.can_list = can_list
    hub.commit(sharded(0))
    hub.after_request = lambda: hub.commit(sharded(len(hub.commits)))
    loaded = await aiotensor.load(f"hf://org/repo{path}")
    assert loaded["a"] == loaded["b"]


@pytest.mark.parametrize("kept_in", ["environment", "file", "options"])
async def test_the_token_is_sent_to_the_hub_but_not_the_cdn(hub, monkeypatch, tmp_path, kept_in):
    hub.token = "hf_secret"
    hub.commit({"model.aiot": saved(model())})
    with pytest.raises(aiotensor.AccessError, match="gated"):
        await aiotensor.load("hf://org/repo")
    options = {"token": "hf_secret"} if kept_in == "options" else {}
    if kept_in == "environment":
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
    if kept_in == "file":
        (tmp_path / "token").write_text("hf_secret\r\n")
    assert_same(await aiotensor.load("hf://org/repo", storage_options=options), model())
    assert hub.cdn.log and not any("hf_secret" in str(headers) for *_, headers in hub.cdn.log)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("org/other", "no such repository"),
        ("org/repo@v9/model.aiot", "org/repo@v9/model.aiot: .*no such revision"),
        ("org/repo/model.aiot", "not found"),
        ("org/repo", "holds no"),
    ],
)
async def test_what_is_missing_is_named(hub, address, cause):
    with pytest.raises(aiotensor.NotFoundError, match=cause):
        await aiotensor.load(f"hf://{address}")


async def test_saving_bad_paths_and_offline_mode_send_no_request(hub, monkeypatch):
    with pytest.raises(ValueError, match="only reads"):
        await aiotensor.save({}, "hf://org/repo/model.aiot")
    with pytest.raises(ValueError, match="has the form"):
        await aiotensor.load("hf://org/repo/../../other")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(aiotensor.TransportError, match="HF_HUB_OFFLINE"):
        await aiotensor.load("hf://org/repo")
    assert not hub.origin.log


async def test_a_rate_limit_error_says_how_long_to_wait(hub):
    hub.origin.handler = lambda request: request.reply(429, {"RateLimit": '"resolvers";r=0;t=400'})
    with pytest.raises(aiotensor.TransportError, match="wait 400 s"):
        await aiotensor.load("hf://org/repo/model.aiot")
