"""Files that other projects wrote."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch

import aiotensor
from tests.support.compare import assert_same, sha256

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


async def test_a_hub_model_from_disk_from_nginx_and_through_aiot(nginx):
    cached = huggingface_hub.hf_hub_download(MINILM, "model.safetensors")
    expected = dict(sorted(safetensors.torch.load_file(cached).items()))
    shutil.copy(cached, nginx.root / "minilm.safetensors")
    await aiotensor.save(await aiotensor.load(cached), nginx.root / "minilm.aiot")
    for url in (
        cached,
        f"{nginx.url}/minilm.safetensors",
        nginx.root / "minilm.aiot",
        f"{nginx.url}/minilm.aiot",
    ):
        assert_same(dict(sorted((await aiotensor.load(url)).items())), expected)


@pytest.mark.parametrize("over_http", [False, True])
async def test_the_corpus(corpus, nginx, over_http):
    shutil.copytree(
        corpus, nginx.root / "corpus", dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    base = f"{nginx.url}/corpus" if over_http else corpus
    listed = json.loads((corpus / "expected.json").read_text())
    files = {name: facts for name, facts in listed.items() if ".safetensors" in name}
    assert files
    for name, facts in files.items():
        loaded = await aiotensor.load(f"{base}/{name}")
        found = {
            key: {"dtype": str(t.dtype)[6:], "shape": list(t.shape), "sha256": sha256(t)}
            for key, t in loaded.items()
        }
        assert found == facts["tensors"], name
