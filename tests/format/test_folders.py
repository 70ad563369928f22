"""Which file is opened when a URL names a folder, for the layouts that trainers and hubs leave."""

import argparse

import pytest
import torch

import aiotensor
from aiotensor import AiotensorWarning, FormatError, NotFoundError
from aiotensor.format.folders import choose_file
from tests.support.forge import saved

TRAINER = "training_args.bin optimizer.pt scheduler.pt scaler.pt rng_state.pth rng_state_1.pth"
ACCELERATE = (
    "optimizer.bin optimizer_1.bin scheduler.bin sampler.bin sampler_1.bin dl_state_dict.bin"
)
SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("pytorch_model.bin", TRAINER),
        ("adapter_model.bin", f"{TRAINER} non_lora_trainables.bin"),
        ("adapter_model.safetensors", f"{TRAINER} value_head.safetensors"),
        ("pytorch_model_fsdp.bin", ACCELERATE),
        ("model.safetensors.index.json", f"{SHARDS} {TRAINER} consolidated.safetensors"),
        ("model.safetensors", "adapter_model.safetensors pytorch_model.bin m.gguf"),
        ("weights.safetensors", "optimizer.safetensors"),
        ("weights.bin.index.json", "weights-00001-of-00002.bin weights-00002-of-00002.bin"),
        ("model-00001-of-00001.safetensors", TRAINER),
        ("weights.pt", "weights-0123456789ab-00001-of-00001.aiot"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.bin"),
        ("mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("consolidated.00.pth", "params.json tokenizer.model tokenizer.bin"),
        ("last.ckpt", "hparams.yaml"),
        ("model_best.pth.tar", "args.pt"),
        ("model.onnx", "weights.bin model.gguf"),
        ("m-Q4_0.gguf", "mmproj-m-f16.gguf imatrix.gguf"),
        ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf"),
        (".metadata", "__0_0.distcp __0.metadata common.pt"),
        ("__0.metadata", "__0_0.distcp __1.metadata __1_0.distcp"),
        ("weights.pt", ".metadata"),
        (".metadata", "__0_0.distcp dataloader.pt"),
        ("train_state.aiot", "statistics.pt"),
        ("training_state.pt", "config.json"),
        ("weights.safetensors.index.json", "weights-00001-of-00001.safetensors"),
    ],
)
def test_the_weights_are_chosen(chosen, others):
    assert choose_file([*others.split(), chosen], None) == chosen


@pytest.mark.parametrize(
    ("names", "error", "advice"),
    [
        (TRAINER, NotFoundError, "'optimizer.pt'.*name the file"),
        (ACCELERATE, NotFoundError, "name the file"),
        ("training_args.bin checkpoint-500", NotFoundError, "subfolders 'checkpoint-500'"),
        ("training_args.bin", NotFoundError, "name the file"),
        (f"{SHARDS} optimizer.pt", NotFoundError, "no index of the shards"),
        ("m-00002-of-00002.gguf", NotFoundError, "first shard"),
        ("model_index.json unet vae", NotFoundError, "diffusers pipeline"),
        ("__0_0.distcp .metadata.tmp common.pt", NotFoundError, "did not finish"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", FormatError, "zero_to_fp32"),
        ("consolidated.00.pth consolidated.01.pth", FormatError, "several"),
        ("m-Q4_0.gguf m-Q8_0.gguf", FormatError, "several.*Q4_0.*Q8_0"),
    ],
)
def test_a_folder_without_clear_weights_is_explained(names, error, advice):
    with pytest.raises(error, match=advice):
        choose_file(names.split(), None)


@pytest.mark.parametrize(
    ("chosen", "others", "doubt"),
    [
        ("merged.pt", SHARDS, "no index"),
        ("adapter_model.safetensors", SHARDS, "no index"),
        ("model.onnx", "data-00001-of-00002.bin data-00002-of-00002.bin", "no index"),
        ("model.pt", "data-00000-of-00001.bin", "no index"),
        ("model.pt", "__0_0.distcp .metadata", "distcp"),
        ("converted.pt", "__0_0.distcp", "distcp"),
        ("ema.safetensors", "__0_0.distcp .metadata", "distcp"),
        ("optimizer.pt", "config.json", "lack of other weights"),
        ("model_and_optimizer.pt", "", "lack of other weights"),
        ("speech_tokenizer.safetensors", "speech_tokenizer.pt", "lack of other weights"),
    ],
)
def test_a_doubtful_choice_warns(chosen, others, doubt):
    with pytest.warns(AiotensorWarning, match=doubt):
        assert choose_file([*others.split(), chosen], None) == chosen


def test_format_narrows_the_choice():
    names = ["model.safetensors", "m.gguf", ".metadata", "__0_0.distcp"]
    assert [choose_file(names, name) for name in ("gguf", "dcp")] == ["m.gguf", ".metadata"]


async def test_a_side_file_is_loaded_only_by_name(tmp_path):
    torch.save({"lr": 0.5}, tmp_path / "optimizer.pt")
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    with pytest.raises(NotFoundError, match=r"training_args\.bin"):
        await aiotensor.load(tmp_path)
    assert await aiotensor.load(tmp_path / "optimizer.pt") == {"lr": 0.5}


async def test_an_adapter_is_found_without_a_listing(web):
    web.files["/lora/adapter_model.safetensors"] = saved({"a": torch.ones(1)}, format="safetensors")
    assert list(await aiotensor.load(f"{web.url}/lora/")) == ["a"]


async def test_a_server_that_denies_hidden_names(web):
    web.handler = lambda request: request.reply(403 if "/." in request.path else 404)
    with pytest.raises(NotFoundError, match="none of"):
        await aiotensor.load(f"{web.url}/run/")
