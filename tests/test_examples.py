"""Runs the LoRA server, the transformers model, the training loop and the notebook in examples/.

The other examples are tested beside the features that they show.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

import aiotensor
from examples import lora_server, training
from tests.support.compare import assert_same
from tests.support.samples import flipped

EXAMPLES = Path(__file__).parent.parent / "examples"


async def test_the_server_swaps_under_traffic_and_cancels_for_a_client_that_leaves(store):
    for version, value in [("initial", 1.0), ("next", 2.0), ("bad", 3.0)]:
        state = {"weight": torch.full((16, 16), value), "bias": torch.full((16,), value)}
        await aiotensor.save(state, f"test://m/base/{version}.aiot")
    store.objects["test://m/base/bad.aiot"] = flipped(store.objects["test://m/base/bad.aiot"], 100)
    await aiotensor.save(
        {"down": torch.ones(1, 16), "up": torch.ones(16, 1)}, "test://m/adapters/a.aiot"
    )

    async with Client(Server(lora_server.application("test://m"))) as client:

        async def predict():
            return (await (await client.post("/predict/a", json=[1] * 16)).json())[0]

        # The base model outputs 17 before the swap and 34 after it. The adapter adds 16.
        swap, *outputs = await asyncio.gather(
            client.post("/swap/next"), *(predict() for _ in range(30))
        )
        assert swap.status == 204 and set(outputs) <= {17 + 16, 34 + 16}
        assert (await client.post("/swap/bad")).status == 502
        assert (await client.post("/predict/b", json=[1] * 16)).status == 404
        assert await predict() == 34 + 16

        # When the HTTP client gives up, the server must cancel the load and close its source.
        store.before_read = lambda *_: asyncio.sleep(3600)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(predict(), 0.2)
        async with asyncio.timeout(10):
            while store.opened:
                await asyncio.sleep(0.01)


def test_a_transformers_model_generates_the_same_tokens():
    script = """
import asyncio
from examples.transformers_model import *
ours, theirs = asyncio.run(load_model()), AutoModelForCausalLM.from_pretrained(MODEL)
assert ours.lm_head.weight is ours.transformer.wte.weight
assert continue_text(ours, "The weights arrived") == continue_text(theirs, "The weights arrived")
aiotensor.sync.verify(f"hf://{MODEL}", module=theirs, select="*.mlp.c_fc.bias")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=EXAMPLES.parent)


def test_training_resumes_bit_for_bit(tmp_path):
    uninterrupted = training.train(tmp_path / "uninterrupted", 20)
    training.train(tmp_path / "resumed", 12)
    assert aiotensor.sync.load(tmp_path / "resumed")["step"] == 10
    assert_same(training.train(tmp_path / "resumed", 20).state_dict(), uninterrupted.state_dict())
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_notebook(tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    assert "0.weight" in notebook.cells[-1].outputs[-1].data["text/plain"]
