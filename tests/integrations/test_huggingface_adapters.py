"""`load_adapter`, and `save_model` of a PEFT model."""

import asyncio
import threading

import peft
import pytest
import safetensors.torch
import torch
import transformers

import aiotensor
from aiotensor.integrations import huggingface
from tests.integrations.huggingface_models import (
    edit_json,
    llama,
    logits,
    lora,
    mixtral,
    offline,  # noqa: F401
    snapshot,
    trained,
)

pytestmark = pytest.mark.usefixtures("offline")
PROMPT = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
QUERIES = {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}


def classifier():
    return llama(cls=transformers.LlamaForSequenceClassification)


ADAPTERS = {
    "lora": (llama, lora),
    "lora on bfloat16": (lambda: llama().to(torch.bfloat16), lora),
    "dora": (llama, lambda: lora(use_dora=True)),
    "head": (classifier, lambda: lora(task_type="SEQ_CLS")),
    "biases": (lambda: llama(attention_bias=True), lambda: lora(bias="all")),
    "tokens": (lambda: llama(tie_word_embeddings=True), lambda: lora(trainable_token_indices=[5])),
    "experts": (mixtral, lambda: lora(target_parameters=["mlp.experts.down_proj"])),
    "ia3": (llama, lambda: peft.IA3Config(feedforward_modules=[], **QUERIES)),
    "loha": (llama, lambda: peft.LoHaConfig(**QUERIES)),
    "lokr": (llama, lambda: peft.LoKrConfig(**QUERIES)),
    "oft": (llama, lambda: peft.OFTConfig(**QUERIES)),
    "prompt": (llama, lambda: peft.PromptTuningConfig(**PROMPT)),
    "prefix": (llama, lambda: peft.PrefixTuningConfig(**PROMPT)),
    "p-tuning": (llama, lambda: peft.PromptEncoderConfig(**PROMPT)),
}


@pytest.fixture
def adapter(tmp_path):
    """A folder that PEFT wrote. Its adapter has layers, a head and biases of its own."""
    config = lora(target_modules=["k_proj"], modules_to_save=["lm_head"], bias="all")
    trained(llama(attention_bias=True), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("kind", ADAPTERS)
async def test_adapters_go_both_ways_and_replace_each_other(kind, tmp_path, path):
    create, config = ADAPTERS[kind]
    trained(create(), config()).save_pretrained(tmp_path / "stock")
    expected = peft.PeftModel.from_pretrained(create(), tmp_path / "stock")
    model = await huggingface.load_adapter(create(), tmp_path / "stock")
    assert (type(model), model.training) == (type(expected), False)
    assert torch.equal(logits(model), logits(expected))

    second = trained(create(), config(), seed=2)
    await huggingface.save_model(second, tmp_path / "ours")
    await huggingface.save_model(second, path)
    expected = peft.PeftModel.from_pretrained(create(), tmp_path / "ours")
    torch.testing.assert_close(logits(expected), logits(second))
    assert not torch.equal(logits(model), logits(expected))
    assert await huggingface.load_adapter(model, path, lock=asyncio.Lock()) is model
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.filterwarnings("error:Adapter .* was active")
async def test_a_replacement_may_differ_and_leaves_the_others_alone(path, tmp_path):
    first = trained(llama(), lora(modules_to_save=["lm_head"]))
    second = trained(llama(), lora(r=4, target_modules=["k_proj"]), seed=2)
    await huggingface.save_model(first, path)
    await huggingface.save_model(second, tmp_path / "second")
    model = await huggingface.load_adapter(llama(), path, "one")
    await huggingface.load_adapter(model, tmp_path / "second", "two", lock=threading.Lock())
    assert torch.equal(logits(model), logits(first))

    await huggingface.load_adapter(model, path, "two")
    await huggingface.load_adapter(model, tmp_path / "second", "one")
    assert model.active_adapters == ["one"]
    assert torch.equal(logits(model), logits(second))
    model.set_adapter("two")
    assert torch.equal(logits(model), logits(first))

    await huggingface.save_model(model, path, adapter="one")
    assert torch.equal(logits(await huggingface.load_adapter(llama(), path)), logits(second))


@pytest.mark.parametrize("name", [None, "default", "other"], ids=["plain", "replace", "add"])
@pytest.mark.parametrize("fault", ["missing", "no head", "unexpected", "shape", "targets"])
async def test_a_failure_leaves_the_model_as_it_was(fault, name, adapter):
    tensors = await aiotensor.load(adapter)
    weight = "base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"
    message = "layers.1.self_attn.k_proj.lora_B"
    if fault == "missing":
        del tensors[weight]
    elif fault == "no head":
        del tensors[message := "base_model.model.lm_head.weight"]
    elif fault == "unexpected":
        tensors[message := weight.replace("layers.1", "layers.2")] = torch.ones(32, 2)
    elif fault == "shape":
        tensors[weight] = torch.ones(3, 2)
    else:
        edit_json(adapter / "adapter_config.json", target_modules=["c_attn"])
        message = "No modules were targeted"
    safetensors.torch.save_file(tensors, adapter / "adapter_model.safetensors")
    model = llama(attention_bias=True)
    model = trained(model, lora()) if name else model
    before, outputs = snapshot(model), logits(model)

    with pytest.raises(aiotensor.MismatchError, match=message):
        await huggingface.load_adapter(model, adapter, name or "default")

    assert snapshot(model) == before
    assert torch.equal(logits(model), outputs)


async def test_a_cancellation_takes_the_adapter_out_again(adapter):
    model = llama(attention_bias=True)
    loop, filling, go_on = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def pause(*_):
        loop.call_soon_threadsafe(filling.set)
        assert go_on.wait(60)

    model.register_load_state_dict_post_hook(pause)
    before = snapshot(model)
    load = asyncio.create_task(huggingface.load_adapter(model, adapter))
    await filling.wait()
    load.cancel()
    go_on.set()
    await asyncio.wait([load])
    assert load.cancelled()
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"megatron_config": {"size": 1}, "megatron_core": "absent"}, "megatron_config"),
        ({"peft_type": "XLORA"}, "XLORA"),
        ({"init_lora_weights": "pissa"}, "plain LoRA"),
    ],
)
async def test_a_config_that_reaches_beyond_the_adapter_is_refused(changes, message, adapter):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(aiotensor.FormatError, match=message):
        await huggingface.load_adapter(llama(attention_bias=True), adapter)


async def test_the_name_of_the_base_model_is_not_taken_from_the_file(adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/model")
    model = await huggingface.load_adapter(llama(attention_bias=True), adapter)
    assert model.peft_config["default"].base_model_name_or_path is None


async def test_the_wrong_model_or_checkpoint_says_what_to_do(adapter, path):
    model = await huggingface.load_adapter(llama(attention_bias=True), adapter)
    with pytest.raises(ValueError, match="pass the PEFT model"):
        await huggingface.load_adapter(model.get_base_model(), adapter)
    await huggingface.save_model(trained(llama(), peft.LoHaConfig(**QUERIES)), path)
    with pytest.raises(aiotensor.MismatchError, match="cannot mix types"):
        await huggingface.load_adapter(model, path)
    await huggingface.save_model(llama(), path)
    with pytest.raises(aiotensor.NotFoundError, match="update_model"):
        await huggingface.load_adapter(model, path)
    model.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        await huggingface.load_adapter(model, adapter)


@pytest.mark.parametrize("name", ["train", "weight"])
async def test_a_name_that_peft_cannot_use_is_refused(name, adapter):
    with pytest.raises(ValueError, match="choose another name"):
        await huggingface.load_adapter(llama(attention_bias=True), adapter, name)


async def test_a_folder_with_a_model_and_an_adapter_says_how_to_get_both(adapter):
    llama(attention_bias=True).save_pretrained(adapter)
    with pytest.warns(aiotensor.AiotensorWarning, match="does not apply an adapter"):
        model = await huggingface.load_model(adapter)
    with pytest.raises(aiotensor.MismatchError, match=r"adapter_model\.safetensors"):
        await huggingface.load_adapter(model, adapter)
    model = await huggingface.load_adapter(model, adapter / "adapter_model.safetensors")
    expected = peft.PeftModel.from_pretrained(llama(attention_bias=True), adapter)
    assert torch.equal(logits(model), logits(expected))


async def test_injected_layers_and_embeddings_are_saved(tmp_path):
    model = peft.inject_adapter_in_model(lora(init_lora_weights=False), llama())
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        torch.nn.init.normal_(embeddings.weight)
    await huggingface.save_model(model, tmp_path, save_embedding_layers=True)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path)), logits(model))


async def test_a_merged_and_unloaded_model_is_saved_whole(path):
    model = trained(llama(), lora()).merge_and_unload()
    await huggingface.save_model(model, path)
    assert torch.equal(logits(await huggingface.load_model(path)), logits(model))
