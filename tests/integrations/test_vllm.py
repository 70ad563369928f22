"""Tests the vLLM integration without vLLM. tests/vllm has the tests with a real engine."""

import asyncio
import importlib.util
import json
import os
import stat
import subprocess
import sys
import threading
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch

import aiotensor
from aiotensor.integrations import vllm
from aiotensor.integrations.vllm import _loading
from aiotensor.integrations.vllm._settings import Settings
from tests.golden.coded import ED25519, public_bytes

KEY = bytes(range(32))
FILES = {"config.json": b'{"rope_theta": 1}', "1_Pooling/config.json": b"{}"}


class Model(torch.nn.Module):
    """Loads weights as a vLLM model does: it fuses `q` and `k`, and skips its tied `head`."""

    def __init__(self):
        super().__init__()
        self.embed = self.head = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
        self.qk = torch.nn.Linear(4, 6, bias=False).requires_grad_(False)
        self.qk.output_partition_sizes = [4, 2]
        self.is_half_loaded = False

    def load_weights(self, weights):
        assert not self.is_half_loaded, "vLLM would mix the two loads"
        self.is_half_loaded = True
        rows = {"embed": self.embed.weight, "q": self.qk.weight[:4], "k": self.qk.weight[4:]}
        loaded = set()
        for name, tensor in weights:
            if (layer := name.removesuffix(".weight")) != "head":
                rows[layer].copy_(tensor)
                loaded.add(name if layer == "embed" else "qk.weight")
        self.is_half_loaded = False
        return loaded

    def finalize(self, model_config):
        self.is_half_loaded = False

    def values(self):
        return {value for tensor in self.parameters() for value in tensor.flatten().tolist()}


class Worker(vllm.WorkerExtension):
    vllm_config = model_config = None

    def __init__(self, arguments):
        self.model = Model()
        settings = Settings.from_extra_config(arguments["model_loader_extra_config"])
        _loading.load(self.model, settings, arguments["model"])

    def get_model(self):
        return self.model

    def reload_weights(self, weights_iterator):
        self.model.load_weights(weights_iterator)


class LLM:
    """An engine with two workers. `before_call(method, rank)` runs before each of their calls."""

    def __init__(self, arguments):
        self.workers = [Worker(arguments), Worker(arguments)]
        self.llm_engine = self.engine_core = self
        extension = arguments["worker_extension_cls"]
        parallel = SimpleNamespace(worker_extension_cls=extension, data_parallel_size=1)
        self.vllm_config = SimpleNamespace(parallel_config=parallel)
        self.before_call = lambda method, rank: None
        self.events = []

    def collective_rpc(self, method, args):
        replies = []
        for rank, worker in enumerate(self.workers):
            self.before_call(method, rank)
            replies.append(getattr(worker, method)(*through_msgpack(args)))
        return through_msgpack(replies)

    def values(self):
        return set().union(*(worker.model.values() for worker in self.workers))

    def has_unfinished_requests(self):
        return False

    def reset_encoder_cache(self):
        pass

    def reset_prefix_cache(self, **options):
        self.events.append("reset")
        return True

    def shutdown(self):
        self.events.append("shutdown")


class AsyncLLM:
    def __init__(self, llm, paused=False):
        self.engine_core, self.vllm_config, self.paused = llm, llm.vllm_config, paused

    async def collective_rpc(self, method, args):
        assert self.paused or method != "aiotensor_load"
        return await asyncio.to_thread(self.engine_core.collective_rpc, method, args)

    async def is_paused(self):
        return self.paused

    async def pause_generation(self, mode, clear_cache):
        self.paused = True

    async def resume_generation(self):
        self.paused = False


def through_msgpack(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def state(value):
    rows = {"embed.weight": 4, "q.weight": 4, "k.weight": 2}
    return {name: torch.full((count, 4), float(value)) for name, count in rows.items()}


def save(weights, url, **options):
    aiotensor.sync.save(weights, url, **{"files": FILES, "durable": False} | options)
    return url


def damage(path, value):
    """Change a byte of the last tensor that is full of `value`."""
    content = bytearray(path.read_bytes())
    content[content.rindex(torch.full((8,), float(value)).numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.fixture(autouse=True)
def stand_in_for_vllm(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    modules = {
        "vllm": {"__spec__": ModuleSpec("vllm", None)},
        "vllm.config": {"set_current_vllm_config": nullcontext},
        "vllm.model_executor.layers.vocab_parallel_embedding": {"UnquantizedEmbeddingMethod": ()},
        "vllm.model_executor.model_loader.reload": {"finalize_layerwise_reload": Model.finalize},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    Path("key").write_text(KEY.hex())


def engine_args(url=None, **options):
    return vllm.engine_args(url, folder="unpacked", **options)


@pytest.fixture
def llm():
    return LLM(engine_args(save(state(1), "v1.aiot")))


@pytest.fixture
def loader_class(monkeypatch):
    class BaseModelLoader:
        def __init__(self, load_config):
            pass

        def load_model(self, vllm_config, model_config, prefix):
            self.load_weights(model := Model(), model_config)
            return model

    def get_group():
        return SimpleNamespace(world_size=1)

    modules = {
        "vllm.distributed": {"get_pp_group": get_group, "get_tp_group": get_group},
        "vllm.platforms": {"current_platform": SimpleNamespace(is_cpu=lambda: True)},
        "vllm.model_executor.model_loader": {
            "BaseModelLoader": BaseModelLoader,
            "register_model_loader": lambda name: lambda cls: cls,
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    spec = importlib.util.find_spec("aiotensor.integrations.vllm._loader")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.AiotensorLoader


def test_the_import_is_light_and_the_temporary_folder_goes_at_exit():
    script = """
import os, sys
from aiotensor.integrations import vllm
assert not {"torch", "vllm"} & sys.modules.keys()
os.mkdir("vllm")  # passes for an installed package
folder = vllm.engine_args("v1.aiot")["model"]
assert os.listdir(folder)
print(folder)
"""
    save(state(1), "v1.aiot")
    environment = os.environ | {"PYTHONPATH": str(Path(aiotensor.__file__).parent.parent)}
    folder = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert not Path(folder.strip()).parent.exists()


@pytest.mark.parametrize("call", [vllm.register, lambda: vllm.engine_args("v1.aiot")])
def test_without_vllm_the_error_names_the_extra(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ImportError, match=r"aiotensor\[vllm\]"):
        call()


def test_the_arguments_have_a_private_folder_and_no_secret():
    receipt = aiotensor.sync.save(state(1), "v1.aiot", files=FILES, key=KEY, checksum="blake3")
    arguments = engine_args(Path("v1.aiot"), key_file=Path("key"), expect=receipt.digest)
    folder = Path(arguments["model"])
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert KEY.hex() not in json.dumps(arguments)
    assert receipt.digest.partition(":")[2] not in json.dumps(arguments)
    assert LLM(arguments).values() == {1}


def test_updates_can_be_deltas_and_must_be_signed(web):
    def publish(name, value, **options):
        weights = state(1) | {"k.weight": torch.full((2, 4), float(value))}
        web.files[f"/{name}"] = Path(save(weights, name, **options)).read_bytes()
        return f"{web.url}/{name}"

    Path("trusted.pem").write_bytes(public_bytes(ED25519))
    url = publish("v1.aiot", 1, sign=ED25519)
    llm = LLM(engine_args(url, trust_file=Path("trusted.pem"), cache_dir="cache"))
    with pytest.raises(aiotensor.IntegrityError, match="it is not signed"):
        vllm.update_weights(llm, publish("v2.aiot", 2, base="v1.aiot"))
    url = publish("v3.aiot", 3, base="v1.aiot", sign=ED25519)
    vllm.update_weights(llm, url)
    assert llm.values() == {1, 3} and os.listdir("cache")


def test_the_folder_depends_only_on_the_files():
    folder = engine_args(save(state(1), "v1.aiot"))["model"]
    assert engine_args(save(state(2), "v2.aiot"))["model"] == folder
    assert engine_args(save(state(1), "v3.aiot", files={"config.json": b"{}"}))["model"] != folder
    assert len(os.listdir("unpacked")) == 2


@pytest.mark.parametrize("file", ["config.json", "chat_template.jinja", "1_Pooling/added.json"])
def test_a_folder_that_has_been_changed_is_not_used_again(file):
    folder = engine_args(save(state(1), "v1.aiot"))["model"]
    Path(folder, file).write_text("changed")
    with pytest.raises(aiotensor.IntegrityError, match="remove that folder"):
        engine_args("v1.aiot")


def test_a_draft_model_loads_its_own_weights(loader_class):
    os.mkdir("draft")
    save(state(2), "draft/model.safetensors")
    arguments = engine_args(save(state(1), "v1.aiot"))
    target = SimpleNamespace(model=arguments["model"], quantization=None)
    draft = SimpleNamespace(model="draft", quantization=None)
    speculation = SimpleNamespace(target_model_config=target)
    for current, wanted, value in [(target, target, 1), (target, draft, 2), (draft, draft, 2)]:
        config = SimpleNamespace(model_config=current, speculative_config=speculation)
        model = loader_class(SimpleNamespace(**arguments)).load_model(config, wanted)
        assert model.values() == {value}


@pytest.mark.parametrize("path", ["absent", "damaged"])
def test_a_failed_reload_leaves_nothing_behind(llm, loader_class, path):
    model = llm.workers[0].model
    config = SimpleNamespace(model=_loading.loaded_models[model].folder)
    loader = loader_class(SimpleNamespace(model_loader_extra_config={}))

    def reload(weights_path=None):
        config.model = weights_path or config.model
        model.load_weights(loader.get_all_weights(config, model))
        return model.values()

    os.mkdir("damaged")
    damage(Path(save(state(3), "damaged/model.aiot")), 3)
    with pytest.raises(aiotensor.AiotensorError):
        reload(path)
    assert reload() == {1}
    with pytest.raises(aiotensor.AiotensorError):
        reload(path)
    vllm.update_weights(llm, save(state(2), "v2.aiot"))
    assert reload() == {2}
    save(state(4), "damaged/model.aiot")
    assert (reload("damaged"), config.model, reload()) == ({4}, "damaged", {4})


def test_secrets_come_from_variables_and_files(minio, name, monkeypatch):
    url, options = f"s3://models/{name}", {"endpoint_url": minio.url}
    passphrase = aiotensor.Passphrase("words", memory_bytes=1 << 16, iterations=1)
    save(state(1), url, key=passphrase, storage_options=options)
    Path("options.json").write_text(json.dumps(options))
    monkeypatch.setenv("URL", url)
    monkeypatch.setenv("WORDS", "words")
    places = {"url_env": "URL", "passphrase_env": "WORDS", "storage_options_file": "options.json"}
    assert LLM(engine_args(**places)).values() == {1}


@pytest.mark.parametrize(
    ("config", "way_out"),
    [
        ({"key": "secret"}, "key_file"),
        ({"passphrase": "secret"}, "passphrase_env"),
        ({"key_env": KEY.hex()}, "holds a key itself"),
        ({"url": "redis://:secret@127.0.0.1/model"}, "url_env"),
        ({"url": "http://127.0.0.1/model?signature=secret"}, "url_env"),
        ({"storage_options": {"secret_access_key": "secret"}}, "storage_options_file"),
        ({"storage_options": {"proxy": "http://me:secret@127.0.0.1"}}, "storage_options_file"),
        ({"keyfile": "secret"}, "valid names are url, "),
        ({"check_missing": "secret"}, "type str"),
    ],
)
def test_a_wrong_extra_config_is_refused_without_quoting_it(config, way_out):
    with pytest.raises((ValueError, TypeError), match=way_out) as raised:
        Settings.from_extra_config(config)
    message = str(raised.value).replace("be a secret", "").replace("secret_access_key", "")
    assert "secret" not in message and KEY.hex() not in message


def test_engine_args_says_what_is_wrong():
    with pytest.raises(aiotensor.NotFoundError, match="files=True"):
        engine_args(save(state(1), "bare.aiot", files={}))
    with pytest.raises(aiotensor.WrongKeyError, match="key_file"):
        engine_args(save(state(1), "v1.aiot", key=KEY))
    with pytest.raises(ValueError, match="url_env"):
        engine_args("http://me:secret@127.0.0.1:1/v1.aiot")


def test_a_replaced_object_does_not_load():
    arguments = engine_args(save(state(1), "v1.aiot"))
    save(state(2), "v1.aiot")
    with pytest.raises(aiotensor.SourceChangedError, match=r"v1\.aiot"):
        LLM(arguments)


def test_a_folder_whose_config_changed_does_not_load():
    os.mkdir("model")
    save(state(1), "model/model.safetensors")
    arguments = engine_args("model")
    Path("model/config.json").write_text('{"rope_theta": 1, "transformers_version": "9"}')
    assert LLM(arguments).values() == {1}
    Path("model/config.json").write_text('{"rope_theta": 2}')
    with pytest.raises(aiotensor.MismatchError, match="rope_theta"):
        LLM(arguments)


@pytest.mark.parametrize(
    ("left_out", "missing"),
    [
        (["embed.weight"], ["embed.weight"]),
        (["k.weight"], ["qk.weight (part 2 of 2)"]),
        (["q.weight", "k.weight"], ["qk.weight"]),
    ],
)
def test_missing_weights_are_found(left_out, missing):
    save(state(1), "v1.aiot", select=lambda name: name not in left_out)
    with pytest.raises(aiotensor.MismatchError) as raised:
        LLM(engine_args("v1.aiot"))
    assert raised.value.missing == missing
    assert 1 in LLM(engine_args("v1.aiot", check_missing=False)).values()


def test_a_quantized_layer_may_compute_some_of_its_parameters():
    model = Model()
    model.qk.scale = torch.nn.Parameter(torch.ones(1))
    _loading.load(model, Settings(save(state(1), "v1.aiot")), "none", is_quantized=True)
    save(state(1), "v1.aiot", select="embed.*")
    with pytest.raises(aiotensor.MismatchError, match=r"qk\.weight, qk\.scale"):
        _loading.load(model, Settings("v1.aiot"), "none", is_quantized=True)


def test_secondary_weights_are_refused():
    model = Model()
    model.secondary_weights = ["another checkpoint"]
    with pytest.raises(ValueError, match="another load_format"):
        _loading.load(model, Settings("v1.aiot"), "none")


def test_experts_on_a_cpu_are_never_replaced(llm):
    model = llm.workers[1].model
    model.w13_weight = torch.nn.Parameter(torch.ones(1))
    _loading.load(model, Settings("v1.aiot", check_missing=False), "none", is_on_cpu=True)
    with pytest.raises(ValueError, match="start a new engine"):
        vllm.update_weights(llm, save(state(2), "v2.aiot"))
    assert llm.values() == {1}


def test_a_tied_weight_may_be_stored_twice_but_must_be_equal(llm):
    vllm.update_weights(llm, save(state(2) | {"head.weight": torch.full((4, 4), 2.0)}, "v2.aiot"))
    save(state(3) | {"head.weight": torch.zeros(4, 4)}, "v3.aiot")
    with pytest.raises(aiotensor.MismatchError, match="tie_word_embeddings"):
        vllm.update_weights(llm, "v3.aiot")
    assert llm.values() == {2}


def test_an_update_inherits_the_key_and_is_what_a_reload_reads():
    arguments = engine_args(save(state(1), "v1.aiot", key=KEY), key_file="key")
    llm = LLM(arguments)
    vllm.update_weights(llm, save(state(2), "v2.aiot", key=KEY))
    assert (llm.values(), llm.events) == ({2}, ["reset"])
    reloaded = _loading.loaded_models[llm.workers[0].model].reread(arguments["model"])
    assert {tensor.max().item() for _, tensor in reloaded} == {2}

    with pytest.raises(aiotensor.WrongKeyError):
        vllm.update_weights(llm, save(state(3), "v3.aiot"))
    vllm.update_weights(llm, "v3.aiot", inherit_key=False)
    assert llm.values() == {3}


def test_the_budget_reaches_the_workers_and_the_updates(monkeypatch):
    budgets, client_class = [], aiotensor.sync.Client

    def create_client(max_inflight_bytes):
        budgets.append(max_inflight_bytes)
        return client_class(max_inflight_bytes=max_inflight_bytes)

    monkeypatch.setattr(aiotensor.sync, "Client", create_client)
    llm = LLM(engine_args(save(state(1), "v1.aiot"), max_inflight_bytes=32 << 20))
    assert budgets == [32 << 20] * 3
    vllm.update_weights(llm, save(state(2), "v2.aiot"))
    assert budgets == [32 << 20] * 8


def test_a_malformed_url_of_an_update_is_not_quoted(llm):
    with pytest.raises((ValueError, aiotensor.AiotensorError)) as raised:
        vllm.update_weights(llm, "http://me:a[hunter2]@127.0.0.1:1/v2.aiot")
    assert "hunter2" not in str(raised.value)


def test_storage_options_stay_with_their_store():
    settings = Settings("https://one.invalid/v1")
    assert settings.has_same_store("https://one.invalid/v2")
    assert not settings.has_same_store("https://two.invalid/v2")
    assert not settings.has_same_store("http://one.invalid/v2")
    assert Settings("s3://one/v1").has_same_store("s3://two/v2")


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"embed.weight": torch.ones(4, 4)}, {}, "missing: q.weight, k.weight"),
        (state(2) | {"v.weight": torch.ones(1)}, {}, "unexpected: v.weight"),
        (state(2) | {"k.weight": torch.ones(1, 4)}, {}, r"\[1, 4\], not float32 \[2, 4\]"),
        (state(2) | {"k.weight": torch.ones(2, 4, dtype=torch.int8)}, {}, "is int8"),
        (state(2), {"files": {"config.json": b"{}"}}, "rope_theta"),
    ],
)
def test_an_update_that_does_not_fit_changes_nothing(llm, weights, options, message):
    os.remove("v1.aiot")  # so that the old weights cannot be loaded again
    with pytest.raises(aiotensor.MismatchError, match=message) as raised:
        vllm.update_weights(llm, save(weights, "v2.aiot", **options))
    assert (llm.values(), llm.events, raised.value.url) == ({1}, [], "v2.aiot")


def test_the_config_check_can_be_turned_off(llm):
    save(state(2), "v2.aiot", files={"config.json": b"{}"})
    vllm.update_weights(llm, "v2.aiot", check_config=False)
    assert llm.values() == {2}


def test_damage_and_a_wrong_digest_are_found_before_any_write(llm):
    os.remove("v1.aiot")
    save(state(2), "v2.aiot", checksum="blake3")
    with pytest.raises(aiotensor.IntegrityError):
        vllm.update_weights(llm, "v2.aiot", expect="blake3:" + "0" * 64, verify_first=False)
    with pytest.raises(ValueError, match="must be a digest"):
        vllm.update_weights(llm, "v2.aiot", expect="", verify_first=False)
    damage(Path("v2.aiot"), 2)
    with pytest.raises(aiotensor.IntegrityError):
        vllm.update_weights(llm, "v2.aiot")
    assert (llm.values(), llm.events) == ({1}, [])


@pytest.mark.parametrize("verify_first", [True, False])
@pytest.mark.parametrize("url", ["v2.aiot", "v2.safetensors"])
def test_ranks_never_keep_different_versions(llm, url, verify_first):
    def replace_object(method, rank):
        if (method, rank) == ("aiotensor_load", 1):
            save(state(3), url)

    llm.before_call = replace_object
    with pytest.raises(aiotensor.SourceChangedError):
        vllm.update_weights(llm, save(state(2), url), verify_first=verify_first)
    assert llm.values() == {1}


@pytest.mark.parametrize("url", ["model.aiot", "model.safetensors"])
def test_an_engine_that_cannot_be_restored_is_shut_down(url):
    llm = LLM(engine_args(save(state(1), url)))
    save(state(3), url)
    damage(Path(save(state(2), "v2.aiot")), 2)
    with pytest.raises(RuntimeError, match="shut down") as raised:
        vllm.update_weights(llm, "v2.aiot", verify_first=False)
    assert llm.events == ["shutdown"]
    assert isinstance(raised.value.__cause__, aiotensor.SourceChangedError)
    assert isinstance(raised.value.__cause__.__cause__, aiotensor.IntegrityError)


def test_ctrl_c_between_the_ranks_shuts_the_engine_down(llm):
    def interrupt(method, rank):
        if (method, rank) == ("aiotensor_load", 1):
            raise KeyboardInterrupt

    llm.before_call = interrupt
    with pytest.raises(KeyboardInterrupt):
        vllm.update_weights(llm, save(state(2), "v2.aiot"))
    assert llm.events == ["shutdown"]


@pytest.mark.parametrize("setting", [{"data_parallel_size": 2}, {"worker_extension_cls": ""}])
def test_some_engines_cannot_be_updated(llm, setting):
    vars(llm.vllm_config.parallel_config).update(setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        vllm.update_weights(llm, "v1.aiot")


@pytest.mark.parametrize("paused", [False, True])
async def test_an_async_update_leaves_the_engine_as_it_was(llm, paused):
    engine = AsyncLLM(llm, paused)
    damage(Path(save(state(3), "v3.aiot")), 3)
    results = await asyncio.gather(
        vllm.update_weights_async(engine, save(state(2), "v2.aiot")),
        vllm.update_weights_async(engine, "v3.aiot", verify_first=False),
        return_exceptions=True,
    )
    assert results[0] is None and isinstance(results[1], aiotensor.IntegrityError)
    assert (llm.values(), engine.paused) == ({2}, paused)


@pytest.mark.parametrize("paused", [False, True])
async def test_a_pause_that_fails_leaves_the_engine_as_it_was(llm, paused):
    async def pause_generation(mode, clear_cache):
        engine.paused = True
        raise RuntimeError("Failed to reset the KV connector cache.")

    engine = AsyncLLM(llm, paused)
    engine.pause_generation = pause_generation
    with pytest.raises(RuntimeError, match="connector"):
        await vllm.update_weights_async(engine, save(state(2), "v2.aiot"))
    assert (llm.values(), engine.paused) == ({1}, paused)


@pytest.mark.parametrize(("during", "value"), [("aiotensor_check", 1), ("aiotensor_load", 2)])
async def test_a_cancelled_update_leaves_one_version(llm, during, value):
    engine, reached, go_on = AsyncLLM(llm), threading.Event(), threading.Event()

    def hold(method, rank):
        if (method, rank) == (during, 1):
            reached.set()
            go_on.wait()

    llm.before_call = hold
    update = asyncio.create_task(vllm.update_weights_async(engine, save(state(2), "v2.aiot")))
    await asyncio.to_thread(reached.wait)
    update.cancel()
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await update
    assert (llm.values(), engine.paused) == ({value}, False)
