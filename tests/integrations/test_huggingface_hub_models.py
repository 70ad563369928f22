"""Published models, from one encrypted object in MinIO, against `from_pretrained`."""

from pathlib import Path

import pytest
import torch
import transformers

import aiotensor
from aiotensor.integrations import huggingface
from harness import stores
from tests.integrations.huggingface_models import (
    TOKENS,
    assert_same_model,
    huggingface_hub,
    mixtral,
    offline,  # noqa: F401
)

TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
GENERATING = [*TOKENIZER, "generation_config.json"]
# For each model: the class to ask for, and its files besides the config and the weights.
MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", GENERATING),
    "distilbert/distilgpt2": (None, GENERATING),
    "distilbert/distilbert-base-uncased": (None, TOKENIZER),
    "google-bert/bert-base-uncased": ("AutoModel", TOKENIZER),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", GENERATING),
    "facebook/dinov2-small": (None, []),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (None, GENERATING),
    "a tiny Mixtral": ("AutoModelForCausalLM", []),
}


def download(repository, tmp_path):
    """Return a local folder that has the model."""
    if repository == "a tiny Mixtral":
        mixtral().save_pretrained(tmp_path)
        return tmp_path
    for name in ["config.json", "model.safetensors", *MODELS[repository][1]]:
        path = huggingface_hub.try_to_load_from_cache(repository, name)
        path = path or huggingface_hub.hf_hub_download(repository, name)
    return Path(path).parent


def output_of(model):
    inputs = {"input_ids": TOKENS}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(0, 1, 3 * 28 * 28).reshape(1, 3, 28, 28)}
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    with torch.no_grad():
        return model(**inputs)[0]


@pytest.mark.parametrize("repository", MODELS)
async def test_a_model_equals_from_pretrained(repository, minio, tmp_path, monkeypatch, request):
    folder = download(repository, tmp_path)
    request.getfixturevalue("offline")
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    # Each model replaces the one before it, which keeps the server's disk small.
    url, key = f"s3://{stores.BUCKET}/published.aiot", aiotensor.generate_key()
    await aiotensor.convert(folder, url, files=True, new_key=key)
    class_name, files = MODELS[repository]
    cls = class_name and getattr(transformers, class_name)

    model = await huggingface.load_model(url, cls, key=key)

    stock_class = cls or getattr(transformers, model.config.architectures[0])
    expected = stock_class.from_pretrained(folder)
    assert_same_model(model, expected)
    assert torch.equal(output_of(model), output_of(expected))

    if files:
        tokenizer = await huggingface.load_tokenizer(url, key=key)
        stock = transformers.AutoTokenizer.from_pretrained(folder)
        text = "Héllo,  world! 12345"
        assert (type(tokenizer), tokenizer(text)) == (type(stock), stock(text))
        assert tokenizer.chat_template == stock.chat_template
