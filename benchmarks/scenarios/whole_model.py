"""From a bucket to a transformers model's first token, against downloading the model first."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import aiotensor
from benchmarks.fixtures import KEY, REAL_MODEL, Fixtures
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall
from harness.stores import BUCKET

_PROMPT = "The capital of France is"


def _first_token(model: Any, tokenizer: Any) -> int:
    inputs = tokenizer(_PROMPT, return_tensors="pt")
    return int(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])


def _write_model(name: str, folder: Path) -> Params:
    """Write the real model, or a larger one of its architecture with random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if name == "real":
        model = AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    else:  # the shapes of SmolLM2-1.7B, with 12 of its 24 layers
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
        config = AutoConfig.from_pretrained(REAL_MODEL, **sizes, **heads)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    return {"nbytes": nbytes, "token": _first_token(model, tokenizer)}


def _setup(name: str, fixtures: Fixtures) -> Params:
    prefix, minio = f"whole-{name}", fixtures.minio
    folder = fixtures.scratch(prefix)
    params = _write_model(name, folder)
    for path in folder.iterdir():
        with path.open("rb") as file:
            minio.client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.name}", Body=file)
    options = {"files": True, "destination_options": {"endpoint_url": minio.url}}
    aiotensor.sync.convert(folder, f"s3://{BUCKET}/{prefix}.aiot", **options)
    aiotensor.sync.convert(folder, f"s3://{BUCKET}/{prefix}.key.aiot", new_key=KEY, **options)
    shutil.rmtree(folder)
    os.sync()
    return params | {
        "prefix": prefix,
        "scratch": str(fixtures.folder),
        "drivers": ["s3"],
        "environment": {"AWS_ENDPOINT_URL": minio.url, "HF_HUB_OFFLINE": "1"},
        "cached_paths": list(map(str, fixtures.folder.glob(f"minio/data/*/{prefix}*/**/part.*"))),
    }


def _import_transformers() -> None:
    """Import what transformers would import on first use, so that no case is timed on that."""
    import transformers

    for name in ("AutoModelForCausalLM", "AutoTokenizer", "GPT2Tokenizer", "LlamaForCausalLM"):
        getattr(transformers, name)


def _seconds_to_token(start: float, model: Any, tokenizer: Any, params: Params) -> float:
    if _first_token(model, tokenizer) != params["token"]:
        raise SystemExit("the first token is not the stock model's")
    return time.perf_counter() - start


def _aiotensor(name: str, ending: str, key: bytes | None = None) -> Case:
    def prepare(params: Params) -> TimedCall:
        from aiotensor.integrations import huggingface

        import_aiotensor(params)
        _import_transformers()
        url = f"s3://{BUCKET}/{params['prefix']}{ending}"

        async def run() -> float:
            start = time.perf_counter()
            async with aiotensor.Client() as client:
                model = await huggingface.load_model(url, key=key, client=client)
                tokenizer = await huggingface.load_tokenizer(url, key=key, client=client)
            return _seconds_to_token(start, model, tokenizer, params)

        return run

    # The first token is computed on the loop, so a lag run would measure only that.
    return Case(name, "reference", prepare)


def _boto3_downloader() -> Callable[[str, str], None]:
    import boto3.s3.transfer

    def download(prefix: str, folder: str) -> None:
        s3 = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        keys = [o["Key"] for o in s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]]
        paths = [os.path.join(folder, key.removeprefix(prefix)) for key in keys]
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(s3.download_file, BUCKET), keys, paths))

    return download


def _obstore_downloader() -> Callable[[str, str], None]:
    from obstore.store import S3Store

    def download(prefix: str, folder: str) -> None:
        endpoint, step = os.environ["AWS_ENDPOINT_URL"], 16 << 20
        store = S3Store(BUCKET, endpoint=endpoint, client_options={"allow_http": True})

        def copy(key: str, start: int) -> None:
            fd = os.open(os.path.join(folder, key.removeprefix(prefix)), os.O_WRONLY | os.O_CREAT)
            os.pwrite(fd, store.get_range(key, start=start, length=step), start)
            os.close(fd)

        objects = store.list(prefix).collect()
        ranges = [(o["path"], start) for o in objects for start in range(0, o["size"], step)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(copy, *zip(*ranges, strict=True)))

    return download


def _download_first(name: str, new_downloader: Callable[[], Callable[[str, str], None]]) -> Case:
    def prepare(params: Params) -> TimedCall:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        _import_transformers()
        download = new_downloader()

        def run() -> float:
            with tempfile.TemporaryDirectory(dir=params["scratch"]) as folder:
                start = time.perf_counter()
                download(f"{params['prefix']}/", folder)
                model = AutoModelForCausalLM.from_pretrained(folder)
                tokenizer = AutoTokenizer.from_pretrained(folder)
                return _seconds_to_token(start, model, tokenizer, params)

        return run

    return Case(f"{name}, then from_pretrained", "peer", prepare)


_CASES = [
    _aiotensor("aiotensor, one object", ".aiot"),
    _aiotensor("aiotensor, one encrypted object", ".key.aiot", KEY),
    _aiotensor("aiotensor, the safetensors folder", "/"),
    _download_first("boto3", _boto3_downloader),
    _download_first("obstore", _obstore_downloader),
]

SCENARIOS = [
    Scenario(
        "first-token",
        "From MinIO to the first token of a 1.8 GB transformers model",
        partial(_setup, "large"),
        _CASES,
        run_by_default=False,
    ),
    Scenario(
        "first-token-real",
        "From MinIO to the first token of SmolLM2-135M-Instruct",
        partial(_setup, "real"),
        _CASES,
        run_by_default=False,
    ),
]
