"""Runs the model server and the notebook in examples/.

The other examples are tested beside the features that they show.
"""

import asyncio
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server
from peft import LoraConfig, get_peft_model
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

import aiotensor
from aiotensor.integrations import huggingface
from examples import model_server
from harness.stores import BUCKET

EXAMPLES = Path(__file__).parent.parent / "examples"


async def test_the_server_swaps_weights_and_adapters_under_traffic(minio, name, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    folder, key, tokenizer = f"s3://{BUCKET}/{name}", aiotensor.generate_key(), ByT5Tokenizer()
    inputs = tokenizer("Hello", return_tensors="pt")

    def new_model(seed, width=16):
        torch.manual_seed(seed)
        sizes = {"hidden_size": width, "intermediate_size": 16, "vocab_size": 128}
        config = LlamaConfig(
            num_hidden_layers=1, num_attention_heads=2, initializer_range=1.0, **sizes
        )
        return LlamaForCausalLM(config).eval()

    def with_adapter(model, seed):
        torch.manual_seed(seed)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=512)
        return get_peft_model(model, config).eval()

    def text_of(model):
        tokens = model.generate(**inputs, max_new_tokens=model_server.MAX_NEW_TOKENS)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    async def publish(model, path):
        await huggingface.save_model(model, f"{folder}/{path}.aiot", tokenizer=tokenizer, key=key)

    expected = {}  # by version, and by the seed of the adapter
    for seed, version in enumerate(["v1", "v2"]):
        await publish(new_model(seed), f"models/{version}")
        expected[version, None] = text_of(new_model(seed))
        expected |= {(version, n): text_of(with_adapter(new_model(seed), n)) for n in (5, 6)}
    assert len(set(expected.values())) == 6
    await publish(new_model(0, width=32), "models/wide")
    await aiotensor.save(new_model(0), f"{folder}/models/foreign.aiot", key=key[::-1])

    async with Client(Server(model_server.application(folder, "v1", key))) as client:

        async def check(adapter, seeds):
            reply = await client.post("/generate", json={"prompt": "Hello", "adapter": adapter})
            answer = await reply.json()
            assert answer["text"] in [expected[answer["version"], seed] for seed in seeds]
            return answer["version"]

        async def post_under_traffic(path, *checks):
            change = asyncio.ensure_future(client.post(path))
            while not change.done():
                await asyncio.gather(*(check(*arguments) for arguments in checks))
            return change.result().status

        base = (None, [None])
        await publish(with_adapter(new_model(0), 5), "adapters/a")
        load_adapter = huggingface.load_adapter

        async def load_after_a_request(*arguments, **options):
            # Requests must go on while an adapter is fetched, even the first.
            await asyncio.wait_for(check(*base), 30)
            return await load_adapter(*arguments, **options)

        monkeypatch.setattr(huggingface, "load_adapter", load_after_a_request)
        assert await post_under_traffic("/adapters/a", base) == 204
        await publish(with_adapter(new_model(0), 5), "adapters/train")
        assert (await client.post("/adapters/train")).status == 400
        assert await post_under_traffic("/models/v2", base, ("a", [5])) == 204
        await publish(with_adapter(new_model(0), 6), "adapters/a")
        assert await post_under_traffic("/adapters/a", base, ("a", [5, 6])) == 204
        for version, status in [("absent", 404), ("wide", 409), ("foreign", 502)]:
            assert (await client.post(f"/models/{version}")).status == status
        for query, status in [
            ({}, 400),
            ({"prompt": "x" * 999}, 400),
            ({"prompt": "x", "adapter": "b"}, 404),
        ]:
            assert (await client.post("/generate", json=query)).status == status
        assert await check(*base) == await check("a", [6]) == "v2"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_notebook(tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    assert "0.weight" in notebook.cells[3].outputs[-1].data["text/html"]
    assert "0.weight" in notebook.cells[-1].outputs[-1].data["text/plain"]
