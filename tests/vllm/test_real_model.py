"""Starts SmolLM2 from an encrypted object on MinIO, updates it, and makes updates fail.

The tests share one engine, whose core has its own process. Each starts from the first weights.
"""

import json
import shutil
import subprocess
import sys
import time
import urllib.request

import pytest
import safetensors.torch
import torch

import aiotensor
from aiotensor.integrations.vllm import engine_args
from harness.servers import free_ports
from harness.stores import BUCKET
from harness.vllm_cpu import ENGINE_OPTIONS, ENVIRONMENT
from tests.vllm import engines

KEY = aiotensor.generate_key()
K_PROJ = "model.layers.3.self_attn.k_proj.weight"
V1, V2 = f"s3://{BUCKET}/v1.aiot", f"s3://{BUCKET}/v2.aiot"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def key_file(scratch):
    (scratch / "key").write_text(KEY.hex())
    return scratch / "key"


@pytest.fixture(scope="module")
def new_weights(real_model):
    """The model's weights, with noise added to every tensor."""
    torch.manual_seed(0)
    weights = safetensors.torch.load_file(real_model / "model.safetensors")
    return {name: tensor * (1 + 0.3 * torch.randn_like(tensor)) for name, tensor in weights.items()}


@pytest.fixture(scope="module")
def stock_answers(real_model, new_weights, scratch):
    """Publish both versions, and return what vLLM's own loader answers with each."""
    new_model = shutil.copytree(real_model, scratch / "new")
    safetensors.torch.save_file(new_weights, new_model / "model.safetensors")
    answers = {}
    for url, folder in [(V1, real_model), (V2, new_model)]:
        aiotensor.sync.convert(folder, url, files=True, new_key=KEY)
        with engines.engine_process(scratch / "stock.log") as stock:
            stock.run(engines.start, model=str(folder))
            answers[url] = stock.run(engines.generate)
    assert answers[V1].tokens != answers[V2].tokens
    return answers


@pytest.fixture(scope="module")
def started(stock_answers, key_file, scratch):
    """The engine, and its first answer."""
    log = scratch / "engine.log"
    with engines.engine_process(log, separate_core=True, VLLM_LOGGING_LEVEL="DEBUG") as engine:
        engine.run(engines.start, **engine_args(V1, key_file=key_file), enable_prefix_caching=True)
        yield engine, engine.run(engines.generate)


@pytest.fixture
def engine(started):
    engine, _ = started
    engine.run(engines.update, V1)
    return engine


def damage(minio, name):
    """Flip a bit two thirds of the way through an object."""
    content = bytearray(minio.client.get_object(Bucket=BUCKET, Key=name)["Body"].read())
    content[len(content) * 2 // 3] ^= 1
    minio.client.put_object(Bucket=BUCKET, Key=name, Body=content)


def test_the_answer_is_the_stock_loaders(started, stock_answers):
    assert started[1] == stock_answers[V1]


def test_an_update_changes_the_answer_although_the_prompt_was_cached(engine, stock_answers):
    assert engine.run(engines.generate) == stock_answers[V1]
    assert engine.run(engines.count_cached_tokens) > 0
    engine.run(engines.update, V2)
    assert engine.run(engines.generate) == stock_answers[V2]


def test_an_update_by_a_delta(engine, stock_answers, new_weights, name):
    base, delta = f"s3://{BUCKET}/{name}-base.aiot", f"s3://{BUCKET}/{name}.aiot"
    older = new_weights | {K_PROJ: new_weights[K_PROJ].clone()}
    older[K_PROJ][::7] = 0
    aiotensor.sync.save(older, base, key=KEY, compress=True)
    assert aiotensor.sync.save(new_weights, delta, key=KEY, base=base).nbytes < 1 << 20
    engine.run(engines.update, delta)
    assert engine.run(engines.generate) == stock_answers[V2]


def test_a_reload_reads_the_update(engine, stock_answers):
    engine.run(engines.update, V2)
    engine.run(engines.reload)
    assert engine.run(engines.generate) == stock_answers[V2]


def test_a_reload_refuses_a_replaced_object(engine, stock_answers, name):
    url = f"s3://{BUCKET}/{name}"
    aiotensor.sync.convert(V2, url, key=KEY, new_key=KEY)
    engine.run(engines.update, url)
    aiotensor.sync.convert(V1, url, key=KEY, new_key=KEY)
    with pytest.raises(Exception, match="has been replaced"):
        engine.run(engines.reload)
    assert engine.run(engines.generate) == stock_answers[V2]


def test_refused_updates_leave_the_old_weights(engine, stock_answers, new_weights, name):
    url = f"s3://{BUCKET}/{name}"
    with pytest.raises(aiotensor.NotFoundError):
        engine.run(engines.update, url)

    aiotensor.sync.save({"w": torch.ones(1)}, url, key=aiotensor.generate_key())
    with pytest.raises(aiotensor.WrongKeyError, match="key_file") as raised:
        engine.run(engines.update, url)
    assert raised.value.url == url

    aiotensor.sync.save(new_weights, url, key=KEY, select=lambda name: name != K_PROJ)
    with pytest.raises(aiotensor.MismatchError) as raised:
        engine.run(engines.update, url)
    assert raised.value.missing == [K_PROJ]

    # vLLM itself would take the first rows of this tensor, and say nothing.
    aiotensor.sync.save(new_weights | {K_PROJ: torch.ones(200, 576)}, url, key=KEY)
    with pytest.raises(aiotensor.MismatchError, match=r"\[200, 576\]"):
        engine.run(engines.update, url)

    assert engine.run(engines.generate) == stock_answers[V1]


@pytest.mark.parametrize("verify_first", [True, False])
def test_damage_leaves_the_old_weights(engine, stock_answers, minio, name, verify_first):
    aiotensor.sync.convert(V2, f"s3://{BUCKET}/{name}", key=KEY, new_key=KEY)
    damage(minio, name)
    with pytest.raises(aiotensor.IntegrityError):
        engine.run(engines.update, f"s3://{BUCKET}/{name}", verify_first=verify_first)
    assert engine.run(engines.generate) == stock_answers[V1]


def test_the_debug_log_has_no_secret(engine, stock_answers, minio):
    signed = minio.client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": "v2.aiot"})
    engine.run(engines.update, signed, storage_options={"headers": {"X-Token": "header-secret"}})
    assert engine.run(engines.generate) == stock_answers[V2]
    with pytest.raises(aiotensor.WrongKeyError):
        engine.run(engines.update, signed, inherit_key=False)

    secrets = [KEY.hex(), repr(KEY)[2:-1], signed.rpartition("=")[2], "header-secret"]
    for url in (V1, V2):
        with aiotensor.sync.open(url, key=KEY) as checkpoint:
            secrets.append(checkpoint.digest.removeprefix("blake3:"))
    log = engine.log.read_text()
    assert V1 in log and "EngineCore" in log and "DEBUG" in log
    assert [secret for secret in [*secrets, "dummy-secret"] if secret in log] == []


def test_an_engine_that_cannot_be_restored_never_answers(engine, minio, name):
    """This test ends the shared engine, so it is the last to use it."""
    url = f"s3://{BUCKET}/{name}"
    aiotensor.sync.convert(V1, url, key=KEY, new_key=KEY)
    engine.run(engines.update, url)
    aiotensor.sync.convert(V2, url, key=KEY, new_key=KEY)
    damage(minio, name)
    with pytest.raises(RuntimeError, match="has been shut down"):
        engine.run(engines.update, url, verify_first=False)
    assert engine.run(engines.generation_error) == "EngineDeadError"


def test_vllm_serve(stock_answers, key_file, tmp_path, monkeypatch):
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    folder, [port] = tmp_path / "model", free_ports(1)
    unpack = [sys.executable, "-m", "aiotensor", "unpack", V1, folder, "--key-file", key_file]
    subprocess.run(unpack, check=True)
    # This is the server that `vllm serve` runs. That command fails in the CPU rebuild, because it
    # looks for a package called "vllm".
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={folder}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--load-format=aiotensor"]
    command += ["--model-loader-extra-config", json.dumps({"url": V1, "key_file": str(key_file)})]
    for option, value in ENGINE_OPTIONS.items():
        command.append(f"--{option}" if value is True else f"--{option}={value}")
    body = {"prompt": engines.LONG_PROMPT, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )

    log, reply = tmp_path / "serve.log", None
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while reply is None and server.poll() is None:
            time.sleep(0.5)
            if "Application startup complete" in log.read_text():
                with urllib.request.urlopen(request) as response:
                    reply = json.load(response)
    finally:
        server.terminate()
        server.wait()
    assert reply, log.read_text()
    assert reply["choices"][0]["token_ids"] == stock_answers[V1].tokens
    assert KEY.hex() not in log.read_text()
