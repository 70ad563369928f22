"""`load_model` and `save_model`."""

import asyncio
import codecs
import math
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import aiotensor
from aiotensor.integrations import huggingface
from aiotensor.integrations.huggingface import _load_model
from aiotensor.sync import huggingface as blocking
from tests.integrations.huggingface_models import (
    assert_same_model,
    edit_json,
    llama,
    logits,
    lora,
    mixtral,
    offline,  # noqa: F401
    t5,
    trained,
)

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def saved(tmp_path):
    """A folder that `save_pretrained` wrote."""
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("suffix", ["/model.aiot", "/v1.5"])
async def test_a_model_returns_from_every_store(folder, suffix):
    model = mixtral()
    model.generation_config.max_new_tokens = 7
    await huggingface.save_model(model, folder + suffix)
    loaded = await huggingface.load_model(folder + suffix)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("layout", ["single", "sharded", "pytorch"])
async def test_an_ordinary_folder_loads_over_http(layout, nginx, name):
    folder, model = nginx.root / name, llama(tie_word_embeddings=True)
    model.save_pretrained(folder, max_shard_size="50KB" if layout == "sharded" else "1GB")
    if layout == "pytorch":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    loaded = await huggingface.load_model(f"{nginx.url}/{name}", AutoModelForCausalLM)
    assert_same_model(loaded, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("max_shard_bytes", [None, 100_000])
@pytest.mark.parametrize("create", [mixtral, t5, lambda: llama(tie_word_embeddings=True)])
async def test_from_pretrained_loads_a_saved_folder(create, max_shard_bytes, tmp_path):
    model = create().to(torch.bfloat16)
    settings = model.config.to_dict()
    await huggingface.save_model(model, tmp_path / "ours", max_shard_bytes=max_shard_bytes)
    assert model.config.to_dict() == settings
    model.save_pretrained(tmp_path / "stock")
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    assert_same_model(type(model).from_pretrained(ours), type(model).from_pretrained(stock))
    assert (await aiotensor.load(ours)).keys() == (await aiotensor.load(stock)).keys()
    for name in ("config.json", "generation_config.json"):
        assert (ours / name).read_text() == (stock / name).read_text()


@pytest.mark.parametrize("dtype", [None, torch.float16, "bfloat16"])
@pytest.mark.parametrize("create", [mixtral, t5])  # T5 keeps a module in float32
async def test_dtypes_are_those_of_from_pretrained(create, dtype, tmp_path):
    model = create()
    model.save_pretrained(tmp_path)
    loaded = await huggingface.load_model(tmp_path, dtype=dtype)
    assert_same_model(loaded, type(model).from_pretrained(tmp_path, dtype=dtype))


@pytest.mark.parametrize("in_config", [None, "float16"])
async def test_the_default_dtype_is_the_configs_or_the_weights(in_config, tmp_path):
    llama().to(torch.bfloat16).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype=in_config)
    model = await huggingface.load_model(tmp_path)
    assert model.dtype == (torch.float16 if in_config else torch.bfloat16)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(tmp_path))


async def test_no_weight_is_in_memory_twice(tmp_path, monkeypatch):
    mixtral().save_pretrained(tmp_path)
    read_tensors, addresses, first_experts, alive = _load_model.read_tensors, set(), [], []

    async def spy(*args, **options):
        tensors = await read_tensors(*args, **options)
        addresses.update(tensor.data_ptr() for tensor in tensors.values())
        names = [name for name in tensors if "layers.0.block_sparse_moe.experts" in name]
        first_experts.extend(weakref.ref(tensors[name].untyped_storage()) for name in names)
        return tensors

    def count_alive(module, name, parameter):
        if name == "down_proj" and not parameter.is_meta:
            alive.append(sum(storage() is not None for storage in first_experts))

    monkeypatch.setattr(_load_model, "read_tensors", spy)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count_alive):
        model = await huggingface.load_model(tmp_path, dtype=torch.bfloat16)
    unfused = [value for name, value in model.named_parameters() if "experts" not in name]
    assert {parameter.data_ptr() for parameter in unfused} <= addresses
    # When the last layer's experts are fused, the parts of the first layer's are gone.
    assert (len(first_experts), alive[-1]) == (36, 0)


async def test_generation_settings_may_be_in_the_config(saved):
    (saved / "generation_config.json").unlink()
    edit_json(saved / "config.json", max_length=33, num_beams=2)
    model = await huggingface.load_model(saved)
    assert model.generation_config.num_beams == 2
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(saved))


async def test_overrides_reach_the_config_and_transformers(saved):
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "dtype": torch.float16}
    model = await huggingface.load_model(saved, **options)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(saved, **options))
    for name, way_out in [
        ("rms_norm_epsilon", "LlamaConfig"),
        ("device_map", "as device"),
        ("trust_remote_code", "as cls"),
        ("torch_dtype", "pass dtype"),
    ]:
        with pytest.raises(TypeError, match=f"{name}.*{way_out}"):
            await huggingface.load_model(saved, **{name: "float16"})


async def test_a_bare_name_of_the_hub_gets_a_hint():
    with pytest.raises(aiotensor.NotFoundError, match=r"pass hf://org/model-1\.5$"):
        await huggingface.load_model("org/model-1.5")
    with pytest.raises(aiotensor.NotFoundError, match=r"directory$"):
        await huggingface.load_model("folder/model.aiot")


async def test_a_new_head_needs_initialize(saved):
    cls = AutoModelForSequenceClassification
    with pytest.raises(aiotensor.MismatchError, match=r"initialize=\['score.\*'\]") as caught:
        await huggingface.load_model(saved, cls)
    assert (caught.value.missing, caught.value.url) == (["score.weight"], str(saved))
    model = await huggingface.load_model(saved, cls, initialize="score.*", num_labels=3)
    assert model.score.weight.shape == (3, 64)
    assert 0 < model.score.weight.std() < 0.1


async def test_a_wrong_shape_is_named(saved):
    edit_json(saved / "config.json", vocab_size=40)
    with pytest.raises(aiotensor.MismatchError, match=r"embed_tokens.*\(32, 64\), but \(40, 64\)"):
        await huggingface.load_model(saved)


@pytest.mark.parametrize(("part", "fused"), [("w1", "gate_up_proj"), ("w2", "down_proj")])
async def test_a_missing_expert_is_named(part, fused, tmp_path):
    mixtral().save_pretrained(tmp_path)
    tensors = await aiotensor.load(tmp_path)
    del tensors[f"model.layers.1.block_sparse_moe.experts.3.{part}.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(aiotensor.MismatchError, match=f"layers.1.mlp.experts.{fused}"):
        await huggingface.load_model(tmp_path)


async def test_keys_and_digests_are_checked(path):
    key = aiotensor.generate_key()
    receipt = await huggingface.save_model(llama(), path, key=key, checksum="blake3")
    assert b"LlamaForCausalLM" not in path.read_bytes()
    for wrong in (None, aiotensor.generate_key()):
        with pytest.raises(aiotensor.WrongKeyError, match="pass the key that the model was saved"):
            await huggingface.load_model(path, key=wrong)
    with pytest.raises(aiotensor.IntegrityError):
        await huggingface.load_model(path, key=key, expect="blake3:" + "0" * 64)
    steps = []
    await huggingface.load_model(
        path, key=key, expect=receipt.digest, progress=lambda *step: steps.append(step)
    )
    assert steps[-1][0] == steps[-1][1] > 0
    with pytest.raises(ValueError, match=r"\.aiot"):
        await huggingface.save_model(llama(), path.parent / "folder", key=key)


async def test_a_checkpoint_that_is_no_model_says_what_to_do(path):
    await aiotensor.save(llama(), path)
    with pytest.raises(aiotensor.NotFoundError, match=r"no config\.json.*files=True"):
        await huggingface.load_model(path)
    await huggingface.save_model(trained(llama(), lora()), path)
    with pytest.raises(aiotensor.MismatchError, match="load_adapter"):
        await huggingface.load_model(path)


@pytest.mark.parametrize(
    ("changes", "cls", "message"),
    [
        ({"architectures": ["NewModel"]}, None, "'NewModel'.*upgrade transformers"),
        ({"architectures": ["pipeline"]}, None, "does not know the architecture"),
        ({"architectures": None}, None, "pass a class as cls"),
        ({"model_type": "new"}, AutoModelForCausalLM, "'new'.*upgrade transformers"),
        ({"hidden_size": "wide"}, None, "config.json is not a valid LlamaConfig"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, None, "'mxfp4'.*from_pretrained"),
        ({"backbone": "org/model"}, None, "looked up outside the model"),
    ],
)
async def test_a_config_that_cannot_be_used_says_why(changes, cls, message, saved):
    edit_json(saved / "config.json", **changes)
    with pytest.raises(aiotensor.FormatError, match=message):
        await huggingface.load_model(saved, cls)


async def test_the_models_own_code_never_runs(saved):
    class OwnConfig(transformers.LlamaConfig):
        model_type = "own"

    class OwnModel(transformers.LlamaForCausalLM):
        config_class = OwnConfig

    (saved / "own.py").write_text(f"open({str(saved / 'ran')!r}, 'w').close()")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(
        saved / "config.json", model_type="own", architectures=["OwnModel"], auto_map=auto_map
    )
    for cls in (None, AutoModelForCausalLM):
        with pytest.raises(aiotensor.FormatError, match="import the model's class yourself"):
            await huggingface.load_model(saved, cls)
    model = await huggingface.load_model(saved, OwnModel)
    assert torch.equal(logits(model), logits(llama(tie_word_embeddings=True)))
    assert not (saved / "ran").exists()


async def test_a_config_cannot_choose_a_kernel_from_the_hub(saved):
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation"], "org/kernel")
    edit_json(saved / "config.json", **kernels)
    model = await huggingface.load_model(saved)
    assert (model.config._attn_implementation, model.use_kernels) == ("sdpa", False)


async def test_json_as_users_have_it(saved):
    config = saved / "config.json"
    edit_json(config, plain=math.inf, tagged={"__float__": "-Infinity"}, unknown=math.nan)
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    model = await huggingface.load_model(saved)
    assert (model.config.plain, model.config.tagged) == (math.inf, -math.inf)
    assert (await huggingface.update_model(model, saved)).missing == []
    for text in ("{,}", "[]"):
        (saved / "generation_config.json").write_text(text)
        with pytest.raises(aiotensor.FormatError, match=r"generation_config\.json"):
            await huggingface.load_model(saved)


@pytest.mark.parametrize("method", ["bitsandbytes", "torchao"])
async def test_a_quantized_model_loads_and_saves(method, saved, path, tmp_path):
    if method == "bitsandbytes":
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    else:
        from torchao.quantization import Int8WeightOnlyConfig

        settings = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    quantized = AutoModelForCausalLM.from_pretrained(saved, quantization_config=settings)
    quantized.save_pretrained(tmp_path / "stock")
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "stock"))

    model = await huggingface.load_model(tmp_path / "stock")
    await huggingface.save_model(model, path)
    await huggingface.save_model(model, tmp_path / "ours")

    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(await huggingface.load_model(path)), expected)
    with pytest.raises(ValueError, match="quantized"):
        await huggingface.update_model(model, saved)
    with pytest.raises(aiotensor.MismatchError, match="quantized"):
        await huggingface.update_model(llama(), path)

    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")), expected)


async def test_builds_take_turns_in_threads_and_outlast_no_call(saved):
    loop, building, go_on = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    events = []

    class Slow(transformers.LlamaForCausalLM):
        def __init__(self, config):
            events.append("begin")
            loop.call_soon_threadsafe(building.set)
            assert go_on.wait(60)
            super().__init__(config)
            events.append("end")

    loads = [
        asyncio.create_task(huggingface.load_model(saved, Slow, dtype=dtype))
        for dtype in ("float16", "bfloat16")
    ]
    await building.wait()
    for load in loads:
        load.cancel()
    await asyncio.sleep(0)
    go_on.set()
    await asyncio.wait(loads)
    assert all(load.cancelled() for load in loads)
    assert events == ["begin", "end"] * (len(events) // 2)
    assert torch.get_default_dtype() == torch.float32


def test_the_blocking_calls(path):
    blocking.save_model(llama(), path)
    with aiotensor.sync.Client() as client:
        model = blocking.load_model(path, client=client)
    blocking.save_model(llama(seed=1), path)
    blocking.update_model(model, path, lock=threading.Lock())
    assert torch.equal(logits(model), logits(llama(seed=1)))
    with pytest.raises(TypeError, match="another event loop"):
        blocking.update_model(model, path, lock=asyncio.Lock())


def test_a_missing_extra_is_found_off_the_loop_and_says_how_to_install_it(saved):
    script = """
        import asyncio, sys, threading

        class Uninstalled:
            def find_spec(self, name, *_):
                if name in ("torch", "transformers", "peft"):
                    print(name, threading.current_thread().name)
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, Uninstalled())
        import aiotensor.sync.huggingface
        from aiotensor.integrations import huggingface

        asyncio.run(huggingface.load_model(sys.argv[1]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script), saved]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["transformers", "aiotensor-huggingface"]
    assert result.stderr.endswith("needs transformers: pip install 'aiotensor[huggingface]'\n")
