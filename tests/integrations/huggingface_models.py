"""Tiny models for the tests of `aiotensor.integrations.huggingface`, and ways to compare them."""

import json
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import huggingface_hub
import peft
import pytest
import torch
import transformers

TOKENS = torch.tensor([[1, 5, 9, 3, 7]])
_DECODER = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture
def offline(monkeypatch):
    """Make every request to the hub fail before it is sent."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def _create(cls, seed, settings):
    torch.manual_seed(seed)
    return cls(cls.config_class(**settings)).eval()


def llama(seed=0, cls=transformers.LlamaForCausalLM, **settings):
    return _create(cls, seed, _DECODER | settings)


def mixtral(seed=0, **settings):
    # With more than ten experts, the order of their names differs from that of their numbers.
    experts = {"num_local_experts": 12}
    return _create(transformers.MixtralForCausalLM, seed, _DECODER | experts | settings)


def t5(seed=0):
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1}
    return _create(transformers.T5ForConditionalGeneration, seed, sizes)


def lora(**settings):
    defaults = {"target_modules": ["q_proj", "v_proj"], "r": 2, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | settings)


def trained(model, config, seed=1):
    """Return `model` with an adapter that changes its outputs."""
    model = peft.get_peft_model(model, config)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def edit_json(path, **changes):
    """Change the entries of a JSON file. None deletes an entry."""
    settings = json.loads(path.read_text()) | changes
    deleted = [name for name, value in changes.items() if value is None]
    path.write_text(json.dumps({k: v for k, v in settings.items() if k not in deleted}))


def snapshot(model):
    """Return what a call that fails must leave as it is."""
    tensors = model.state_dict(keep_vars=True)
    return (
        [(name, type(module), module.training) for name, module in model.named_modules()],
        {name: (t.data_ptr(), t.requires_grad, t.tolist()) for name, t in tensors.items()},
        list(getattr(model, "peft_config", ())),
    )


def _tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


def assert_same_model(model, expected):
    assert (type(model), model.training) == (type(expected), expected.training)
    ours, theirs = _tensors(model), _tensors(expected)
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert torch.equal(ours[name], tensor), name
    # These lists have only the first name of a tied weight.
    assert list(dict(model.named_parameters())) == list(dict(expected.named_parameters()))
    no_path = {"_name_or_path": ""}
    assert model.config.to_dict() | no_path == expected.config.to_dict() | no_path
    assert model.config._attn_implementation == expected.config._attn_implementation
    if expected.can_generate():
        assert model.generation_config.to_dict() == expected.generation_config.to_dict()
