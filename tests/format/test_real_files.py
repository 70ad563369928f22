"""Loading and converting files that other projects wrote: a Hub model and the test corpus."""

import gzip
import io
import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch

import aiotensor
from aiotensor.format import tree
from tests.support.compare import assert_same, sha256
from tests.support.samples import NOT_IN_THIS_TORCH

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The corpus lists neither NumPy arrays nor the tensors outside the initializers of ONNX models.
with_unlisted_tensors = pytest.mark.filterwarnings(
    "ignore:left out the (graph's constants|strings|sparse tensors|NumPy arrays)"
)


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


@pytest.fixture(scope="module")
def samples(corpus, nginx):
    """Return the expected contents of each corpus file whose dtypes this torch version has.

    The files are copied to where nginx serves them, under corpus/.
    """
    copy = nginx.root / "corpus"
    shutil.copytree(corpus, copy, dirs_exist_ok=True, copy_function=shutil.copyfile)
    listed = json.loads((corpus / "expected.json").read_text())
    for name, facts in listed.items():
        if facts.get("gzip"):
            (copy / name).write_bytes(gzip.decompress((corpus / name).read_bytes()))
        if "key_hex" in facts:
            facts["key"] = bytes.fromhex(facts["key_hex"])
        if "passphrase" in facts:
            facts["key"] = aiotensor.Passphrase(facts["passphrase"])
    return {
        name: facts
        for name, facts in listed.items()
        if NOT_IN_THIS_TORCH.isdisjoint(info["dtype"] for info in facts["tensors"].values())
    }


def describe_tensors(tensors):
    return {
        name: {
            "dtype": str(tensor.dtype)[6:],
            "shape": list(tensor.shape),
            "sha256": sha256(tensor),
        }
        for name, tensor in tensors.items()
    }


def expected_description(facts):
    keys = ("dtype", "shape", "sha256")
    return {name: {key: info[key] for key in keys} for name, info in facts["tensors"].items()}


@with_unlisted_tensors
@pytest.mark.parametrize("over_http", [False, True])
async def test_the_corpus(samples, nginx, over_http):
    base = nginx.url if over_http else nginx.root
    async with aiotensor.Client() as client:
        for name, facts in samples.items():
            url, options = f"{base}/corpus/{name}", {"key": facts.get("key"), "client": client}
            flat = await aiotensor.load(url, flat=True, verify=over_http, **options)
            assert describe_tensors(flat) == expected_description(facts), name
            leaves = dict(tree.leaves(await aiotensor.load(url, **options)))
            assert facts.get("values", {}).items() <= leaves.items(), name
            await aiotensor.verify(url, **options)
            async with aiotensor.open(url, **options) as checkpoint:
                assert facts.get("metadata", {}).items() <= checkpoint.metadata.items(), name
                for key, info in checkpoint.tensors.items():
                    assert info.raw_dtype == facts["tensors"][key].get("onnx_type"), name
                stream = checkpoint.stream(
                    slices=lambda _, info: (slice(1, None, 2),) * len(info.shape)
                )
                sliced = {key: tensor async for key, tensor in stream}
            for key, tensor in flat.items():
                assert_same(
                    sliced[key], tensor[(slice(1, None, 2),) * tensor.dim()], f"{name} {key}"
                )


@with_unlisted_tensors
async def test_the_corpus_converted(samples, nginx, path):
    for name, facts in samples.items():
        source = nginx.root / "corpus" / name
        await aiotensor.convert(source, path, flat=True, key=facts.get("key"), new_key=None)
        assert describe_tensors(await aiotensor.load(path)) == expected_description(facts), name


async def test_burns_own_file_comes_back_byte_for_byte(samples, nginx, path):
    source = nginx.root / "corpus/burnpack/burn_mnist_trimmed.bpk.gz"
    for intermediate_format in ("aiot", "safetensors", "onnx"):
        await aiotensor.convert(source, path, format=intermediate_format)
        await aiotensor.convert(path, buffer := io.BytesIO(), format="burnpack")
        assert buffer.getvalue() == source.read_bytes()


async def test_bfloat16_that_paddle_has_mislabelled(samples, nginx):
    path = nginx.root / "corpus/paddle/bf16_as_u16.safetensors"
    reinterpreted = (await aiotensor.load(path, u16_as_bfloat16=True))["t_bfloat16"]
    assert_same(reinterpreted, (await aiotensor.load(path))["t_bfloat16"].view(torch.bfloat16))
