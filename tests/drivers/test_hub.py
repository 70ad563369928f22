"""The hf:// driver against a mock of the Hugging Face hub, and with one real model."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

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
        for variable in list(os.environ):
            if variable.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
                monkeypatch.delenv(variable)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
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
    with pytest.MonkeyPatch.context() as patch:  # the cache, as huggingface_hub really writes it
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert_same(await aiotensor.load(f"hf://{MINILM}"), state)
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


@pytest.fixture(params=["with huggingface_hub", "without it", "with an old one"])
def token_file(request, hub, tmp_path, monkeypatch):
    """The file in which `hf auth login` stores the token."""
    if request.param == "without it":
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    elif request.param == "with an old one":
        old = module_from_spec(ModuleSpec("huggingface_hub", None))
        old.constants = huggingface_hub.constants
        monkeypatch.setitem(sys.modules, "huggingface_hub", old)
    else:
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        stored_tokens = str(tmp_path / "stored_tokens")
        monkeypatch.setattr(huggingface_hub.constants, "HF_STORED_TOKENS_PATH", stored_tokens)
    hub.commit({"model.aiot": saved(model())})
    return tmp_path / "token"


@pytest.mark.parametrize(
    ("variables", "options", "sent"),
    [
        ({}, {}, "Bearer stored"),
        ({"HUGGING_FACE_HUB_TOKEN": "older"}, {}, "Bearer older"),
        ({"HUGGING_FACE_HUB_TOKEN": "older", "HF_TOKEN": "newer"}, {}, "Bearer newer"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, {}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes", "HF_TOKEN": "newer"}, {}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, {"token": True}, "Bearer stored"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, {"token": "given"}, "Bearer given"),
        ({}, {"token": False}, None),
        ({}, {"token": ""}, None),
    ],
)
async def test_which_token_is_sent(hub, token_file, monkeypatch, variables, options, sent):
    token_file.write_text("\N{BYTE ORDER MARK}stored\n", "utf-8")
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    async with aiotensor.open("hf://org/repo", storage_options=options):
        assert {headers["Authorization"] for *_, headers in hub.origin.log} == {sent}


async def test_a_new_token_reaches_a_client_and_an_open_checkpoint(hub, token_file):
    def log_in(token):
        hub.token = token
        token_file.write_text(token)

    async with aiotensor.Client() as client:
        log_in("first")
        assert_same(await aiotensor.load("hf://org/repo", client=client), model())
        log_in("second")
        async with aiotensor.open("hf://org/repo", client=client) as checkpoint:
            log_in("third")
            serve, asked = hub.cdn.handler, len(hub.origin.log)
            # The signed URL expires, so the hub is asked again.
            hub.cdn.handler = lambda r: serve(r) if len(hub.origin.log) > asked else r.reply(403)
            assert_same(await checkpoint.get("embed"), model()["embed"])


async def test_huggingface_hub_supplies_the_token(hub, tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("hf_secret")

    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: "renewed")
    hub.token = "renewed"
    hub.commit({"model.aiot": saved({"a": 1})})
    assert await aiotensor.load("hf://org/repo") == {"a": 1}
    monkeypatch.setattr(huggingface_hub, "get_token", fail)
    with pytest.raises(aiotensor.AccessError, match=r"get_token\(\) failed with RuntimeError$"):
        await aiotensor.load("hf://org/repo")


async def test_redirects_on_the_hub_s_own_host(hub):
    """A renamed repository is followed. A redirect to the bytes, signed for GET, is not."""

    def handler(request):
        if request.path.startswith("/org/old/"):
            request.reply(307, {"Location": request.path.replace("/old/", "/new/")})
        elif request.path.startswith("/org/new/"):
            linked = {"X-Linked-Etag": '"1"', "X-Repo-Commit": "c" * 40}
            request.reply(302, {"Location": "/bytes?signature=1", **linked})
        else:
            request.reply(403) if request.command == "HEAD" else request.serve()

    hub.origin.files["/bytes"], hub.origin.handler = saved(model()), handler
    assert_same(await aiotensor.load("hf://org/old/model.aiot"), model())
    assert f"/org/new/resolve/{'c' * 40}/model.aiot" in [path for path, *_ in hub.origin.log]


def put_in_cache(repository, ref, commit, files):
    """Store files as huggingface_hub does: as links from a commit's snapshot to blobs."""
    for number, (name, data) in enumerate(files.items()):
        blob, link = (
            repository / f"blobs/{commit}{number}",
            repository / "snapshots" / commit / name,
        )
        for path in (blob, link, repository / "refs" / ref):
            path.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (repository / "refs" / ref).write_text(commit)


@pytest.mark.parametrize(
    ("address", "value"),
    [
        ("org/repo", 1),
        ("org/repo/model.safetensors", 1),
        ("org/repo/model.safetensors.index.json", 1),
        (f"org/repo@{'1' * 40}/", 1),
        ("org/repo@refs/pr/2/unet", 2),
        ("org/repo@refs%2Fpr%2F2/unet/", 2),
        ("datasets/org/repo", 3),
    ],
)
@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
async def test_offline_mode_reads_the_hub_s_cache(
    hub, tmp_path, monkeypatch, variable, address, value
):
    in_folder = {f"unet/{name}": data for name, data in sharded(2).items()}
    put_in_cache(tmp_path / "hub/models--org--repo", "main", "1" * 40, sharded(1))
    put_in_cache(tmp_path / "hub/models--org--repo", "refs/pr/2", "2" * 40, in_folder)
    put_in_cache(tmp_path / "hub/datasets--org--repo", "main", "3" * 40, sharded(3))
    monkeypatch.setenv(variable, "1")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert await aiotensor.load(f"hf://{address}") == {"a": value, "b": value}
    assert not hub.origin.log


@pytest.mark.parametrize(
    ("address", "error", "cause"),
    [
        ("org/repo@v2", aiotensor.TransportError, "lacks this revision, and HF_HUB_OFFLINE"),
        ("org/repo/other.aiot", aiotensor.NotFoundError, "lacks this file, and HF_HUB_OFFLINE"),
        ("org/repo/{outside}", aiotensor.NotFoundError, "lacks this file"),
        ("org/repo@%2E%2E%2Frefs%2Fmain", ValueError, "has the form"),
    ],
)
async def test_what_the_cache_lacks(hub, tmp_path, monkeypatch, address, error, cause):
    put_in_cache(tmp_path / "elsewhere/models--org--repo", "main", "1" * 40, sharded(1))
    (outside := tmp_path / "outside.aiot").write_bytes(saved({}))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(error, match=cause):
        await aiotensor.load(f"hf://{address.format(outside=outside)}")
