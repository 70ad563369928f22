"""`update_model`."""

import asyncio
import threading

import peft
import pytest
import torch
import transformers

import aiotensor
from aiotensor.integrations import huggingface
from tests.golden.coded import ED25519, P256
from tests.integrations.huggingface_models import (
    llama,
    logits,
    lora,
    mixtral,
    offline,  # noqa: F401
    snapshot,
    trained,
)

pytestmark = pytest.mark.usefixtures("offline")
ON_EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def tied(seed=0):
    return llama(seed, tie_word_embeddings=True)


def layout(model):
    return {name: (t.data_ptr(), t.dtype) for name, t in model.state_dict().items()}


class AnnouncingLock:
    """An async lock that tells when somebody asks for it, and is free only when told to be."""

    def __init__(self):
        self.wanted, self.free = asyncio.Event(), asyncio.Event()

    async def __aenter__(self):
        self.wanted.set()
        await self.free.wait()

    async def __aexit__(self, *_):
        pass


@pytest.mark.parametrize("save", [huggingface.save_model, aiotensor.save])
@pytest.mark.parametrize("create", [llama, tied, mixtral])
async def test_the_weights_are_replaced_in_place(create, save, path):
    model, new = create(), create(seed=1)
    before = layout(model)
    await save(new, path)
    report = await huggingface.update_model(model, path)
    assert report == aiotensor.LoadReport(list(before), [], [])
    assert layout(model) == before
    assert torch.equal(logits(model), logits(new))


async def test_old_names_and_prefixes_find_their_weights(path):
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model, new = transformers.BertModel(config), transformers.BertModel(config)
    torch.nn.init.normal_(new.embeddings.LayerNorm.weight)
    tensors = new.state_dict() | {"embeddings.position_ids": new.embeddings.position_ids}
    await aiotensor.save(
        tensors, path, rename=lambda name: "bert." + name.replace("Norm.weight", "Norm.gamma")
    )
    await huggingface.update_model(model, path)
    torch.testing.assert_close(model.state_dict(), new.state_dict(), rtol=0, atol=0)


async def test_each_weight_keeps_its_dtype(path):
    with torch.inference_mode():
        model = mixtral().to(torch.bfloat16)
        model.model.norm.float()
        model.model.layers[0].mlp.experts.float()
    before, new = layout(model), mixtral(seed=1)
    await huggingface.save_model(new, path)
    await huggingface.update_model(model, path, lock=threading.Lock())
    assert layout(model) == before
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, new.state_dict()[name].to(weight.dtype)), name


@pytest.mark.parametrize(
    ("create", "config"),
    [
        (llama, lora(modules_to_save=["lm_head"])),
        (tied, lora(use_dora=True, trainable_token_indices=[1, 5])),
        (mixtral, lora(**ON_EXPERTS)),
        (llama, peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")),
    ],
    ids=["modules_to_save", "dora and tokens", "experts", "prompt"],
)
async def test_an_attached_adapter_stays(create, config, path, tmp_path):
    model = trained(create(), config)
    model.save_pretrained(tmp_path / "adapter")
    await huggingface.save_model(create(seed=2), path)
    await huggingface.update_model(model, path, lock=asyncio.Lock())
    expected = peft.PeftModel.from_pretrained(create(seed=2), tmp_path / "adapter")
    assert torch.equal(logits(model), logits(expected))
    if not config.is_prompt_learning:
        with model.disable_adapter():
            assert torch.equal(logits(model), logits(create(seed=2)))


async def test_injected_layers_need_no_peft_model(path):
    model = peft.inject_adapter_in_model(lora(), llama())  # a new adapter changes nothing yet
    await huggingface.save_model(llama(seed=1), path)
    await huggingface.update_model(model, path)
    assert torch.equal(logits(model), logits(llama(seed=1)))


async def test_an_update_may_be_planned_during_a_forward_pass(path):
    model, lock = trained(mixtral(), lora(**ON_EXPERTS)), AnnouncingLock()
    await huggingface.save_model(mixtral(seed=1), path)
    with model.get_base_model().model.layers[0].mlp.experts._activate_lora(["default"]):
        update = asyncio.create_task(huggingface.update_model(model, path, lock=lock))
        await lock.wanted.wait()
    lock.free.set()
    await update
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(mixtral(seed=1)))


async def test_adapters_that_live_in_the_base_weights(path):
    await huggingface.save_model(llama(seed=1, attention_bias=True), path)
    with pytest.raises(ValueError, match=r"pissa.*plain LoRA"):
        await huggingface.update_model(trained(llama(), lora(init_lora_weights="pissa")), path)
    with pytest.warns(aiotensor.AiotensorWarning, match="trained biases"):
        await huggingface.update_model(trained(llama(attention_bias=True), lora(bias="all")), path)

    model, lock = trained(llama(attention_bias=True), lora()), AnnouncingLock()
    update = asyncio.create_task(huggingface.update_model(model, path, lock=lock))
    await lock.wanted.wait()
    model.merge_adapter()  # after the first check
    before = snapshot(model)
    lock.free.set()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        await update
    assert snapshot(model) == before


def other_family():
    return llama(1, cls=transformers.MistralForCausalLM)


@pytest.mark.parametrize(
    ("live", "new", "with_config", "message"),
    [
        (llama, other_family, True, "model type 'mistral'"),
        (llama, lambda: llama(rope_theta=5.0), True, "rope_parameters.rope_theta is 5.0"),
        (llama, tied, True, "tie_word_embeddings"),
        (llama, lambda: llama(num_hidden_layers=3), False, "no place for 'model.layers.2"),
        (llama, lambda: llama(num_hidden_layers=1), False, "lacks 'model.layers.1"),
        (llama, lambda: llama(vocab_size=40), False, r"\(40, 64\), but \(32, 64\)"),
        (tied, lambda: llama(seed=1), False, "the model ties"),
        (mixtral, lambda: mixtral(num_local_experts=4), False, "gate_up_proj"),
        (llama, lambda: trained(llama(), lora()), True, "load_adapter"),
    ],
)
async def test_another_model_is_refused(live, new, with_config, message, path):
    model = live()
    before = snapshot(model)
    await (huggingface.save_model if with_config else aiotensor.save)(new(), path)
    with pytest.raises(aiotensor.MismatchError, match=message):
        await huggingface.update_model(model, path)
    assert snapshot(model) == before


async def test_overridden_and_harmless_settings_may_differ(path):
    await huggingface.save_model(llama(attention_dropout=0.5, pad_token_id=0), path)
    report = await huggingface.update_model(llama(rms_norm_eps=0.5), path, rms_norm_eps=0.5)
    assert report.missing == []


async def test_another_head_is_reported(path):
    await huggingface.save_model(llama(seed=1), path)
    report = await huggingface.update_model(llama(cls=transformers.LlamaModel), path)
    assert report.unexpected == ["lm_head.weight"]


async def test_a_damaged_checkpoint_changes_nothing(path):
    model, new = llama(), llama(seed=1)
    before = snapshot(model)
    await huggingface.save_model(new, path)
    data = bytearray(path.read_bytes())
    data[data.index(new.lm_head.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(aiotensor.IntegrityError):
        await huggingface.update_model(model, path)
    assert snapshot(model) == before


async def test_nothing_is_fetched_or_changed_while_waiting_for_the_lock(path):
    model, lock = llama(), AnnouncingLock()
    before = snapshot(model)
    await huggingface.save_model(llama(seed=1), path)

    cancelled = asyncio.create_task(huggingface.update_model(model, path, lock=lock))
    await lock.wanted.wait()
    cancelled.cancel()
    await asyncio.wait([cancelled])
    lock.wanted.clear()
    update = asyncio.create_task(huggingface.update_model(model, path, lock=lock))
    await lock.wanted.wait()
    assert cancelled.cancelled()
    assert snapshot(model) == before

    path.write_bytes(b"")
    lock.free.set()
    await update
    assert torch.equal(logits(model), logits(llama(seed=1)))


def step(model):
    """Change a few values of every weight."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.view(-1)[::200] += 0.5
    return model


@pytest.mark.parametrize("save", [huggingface.save_model, aiotensor.save])
@pytest.mark.parametrize("create", [llama, tied, mixtral])
async def test_a_delta_is_patched_in_under_an_adapter(create, save, tmp_path):
    model, base, delta = trained(create(), lora()), tmp_path / "0.aiot", tmp_path / "1.aiot"
    await save(create(), base)
    receipt = await save(step(create()), delta, base=base, sign=ED25519)
    if (create, save) != (mixtral, huggingface.save_model):  # it stores the experts apart
        base.unlink()
    before = snapshot(model)
    with pytest.raises(aiotensor.IntegrityError, match="trusted signer"):
        await huggingface.update_model(model, delta, trust=P256.public_key())
    assert snapshot(model) == before
    report = await huggingface.update_model(model, delta, trust=ED25519.public_key())
    assert report.digest == receipt.digest
    assert torch.equal(logits(model), logits(trained(step(create()), lora())))


async def test_a_model_that_holds_no_base_loads_the_chain(tmp_path):
    base, delta = tmp_path / "0.aiot", tmp_path / "1.aiot"
    await huggingface.save_model(llama(), base, compress=True)
    await huggingface.save_model(new := step(llama()), delta, base=base)
    await huggingface.update_model(model := llama(seed=1), delta)
    assert torch.equal(logits(model), logits(new))
    assert torch.equal(logits(await huggingface.load_model(delta)), logits(new))
