"""Tests with tiny models: model folders, experts, two ranks, and starts that must fail."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import aiotensor
from aiotensor.integrations.vllm import engine_args
from harness.stores import BUCKET
from tests.vllm import engines

WIDTH, EXPERTS, VOCABULARY = 256, 2, 49152
CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
BY_HAND = {
    "load_format": "aiotensor",
    "worker_extension_cls": "aiotensor.integrations.vllm.WorkerExtension",
}


def write_model(folder, real_model, seed, kind=LLAMA, leave_out=()):
    """Write a model folder with random weights and SmolLM2's tokenizer."""
    shapes = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
    if kind is MIXTRAL:
        shapes["block_sparse_moe.gate"] = (EXPERTS, WIDTH)
        for expert in range(EXPERTS):
            shapes |= {f"block_sparse_moe.experts.{expert}.w{n}": (WIDTH, WIDTH) for n in (1, 2, 3)}
    else:
        shapes |= {f"mlp.{part}_proj": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    shapes["model.norm"] = (WIDTH,)
    torch.manual_seed(seed)
    weights = {
        f"{name}.weight": (torch.randn(shape) / 4 ** (len(shape) - 1)).bfloat16()
        for name, shape in shapes.items()
        if not name.endswith(leave_out)
    }
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | kind))
    for path in real_model.glob("token*"):
        shutil.copy(path, folder)
    return folder


def upload(minio, folder, prefix):
    for path in folder.iterdir():
        minio.client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.name}", Body=path.read_bytes())
    return f"s3://{BUCKET}/{prefix}/"


def test_experts_load_but_are_not_updated_on_a_cpu(real_model, tmp_path):
    folder = write_model(tmp_path / "model", real_model, 1, MIXTRAL)
    with engines.engine_process(tmp_path / "stock.log") as stock:
        stock.run(engines.start, model=str(folder))
        expected = stock.run(engines.generate)
        stock.run(engines.reload)
        assert stock.run(engines.generate) != expected, "vLLM is fixed, so allow these updates"

    with engines.engine_process(tmp_path / "engine.log") as engine:
        engine.run(engines.start, model=str(folder), **BY_HAND)
        with pytest.raises(ValueError, match="mixture of experts"):
            engine.run(engines.update, folder)
        assert engine.run(engines.generate) == expected


def test_a_local_folder_loads_and_reloads(real_model, tmp_path):
    folder = write_model(tmp_path / "model", real_model, 1)
    other = write_model(tmp_path / "other", real_model, 2)
    with engines.engine_process(tmp_path / "engine.log") as engine:
        engine.run(engines.start, model=str(folder), **BY_HAND)
        expected = engine.run(engines.generate)
        engine.run(engines.reload, weights_path=str(other))
        assert engine.run(engines.generate).tokens != expected.tokens
        engine.run(engines.update, folder)
        assert engine.run(engines.generate) == expected

        # With its core in the caller's process too, a half-updated engine must not answer.
        write_damaged(other, tmp_path / "damaged.aiot")
        (folder / "model.safetensors").unlink()
        with pytest.raises(RuntimeError, match="has been shut down"):
            engine.run(engines.update, tmp_path / "damaged.aiot", verify_first=False)
        assert engine.run(engines.generation_error)


def write_damaged(folder, path):
    aiotensor.sync.convert(folder, path)
    content = bytearray(path.read_bytes())
    content[len(content) * 99 // 100] ^= 1
    path.write_bytes(content)


def test_two_ranks_are_updated_under_traffic(real_model, minio, name, tmp_path):
    folders = [write_model(tmp_path / str(seed), real_model, seed) for seed in (1, 2)]
    with engines.engine_process(tmp_path / "stock.log", separate_core=True) as stock:
        stock.run(engines.start, model=str(folders[0]), tensor_parallel_size=2)
        old = stock.run(engines.generate).tokens
        stock.run(engines.reload, weights_path=str(folders[1]))
        new = stock.run(engines.generate).tokens
    assert old != new

    urls = [upload(minio, folder, f"{name}/{folder.name}") for folder in folders]
    write_damaged(folders[1], tmp_path / "damaged.aiot")
    arguments = engine_args(urls[0]) | {"tensor_parallel_size": 2}
    with engines.engine_process(tmp_path / "engine.log", separate_core=True) as engine:
        error, before, after = engine.run(
            engines.update_under_traffic, arguments, tmp_path / "damaged.aiot", urls[1]
        )
    assert isinstance(error, aiotensor.IntegrityError)
    assert all(answer.tokens == old for answer in before)
    assert all(answer.tokens in (old, new) for answer in after)
    assert after[-1].tokens == new


def test_missing_weights_stop_the_start(real_model, tmp_path):
    leave_out = ("k_proj", "o_proj", "experts.1.w3")
    folder = write_model(tmp_path / "model", real_model, 1, MIXTRAL, leave_out)
    with (
        engines.engine_process(tmp_path / "engine.log") as engine,
        pytest.raises(aiotensor.MismatchError) as raised,
    ):
        engine.run(engines.start, model=str(folder), load_format="aiotensor")
    projection, fused, expert = raised.value.missing
    assert projection == "model.layers.0.self_attn.o_proj.weight"
    assert fused == "model.layers.0.self_attn.qkv_proj.weight (part 2 of 3)"
    assert expert.endswith(f"w13_weight (expert 1, row {WIDTH})")
