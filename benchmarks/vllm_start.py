"""Times vLLM from a model in a bucket to its first token, with each loader. See `make bench-vllm`.

Every run has a new interpreter, which also holds the engine's core and its worker. The loaders take
turns, and each round starts with a different one. The table gives medians:

- First token: from the start of the interpreter. Most of this is vLLM's own start-up.
- Weights: the loader's `load_weights`, plus whatever the case fetches before it starts the engine.
- Load MiB: how far resident memory rose during `load_weights`. vLLM has allocated the model by
  then but not touched it, so the least possible is the size of the weights.
- Peak MiB: the highest resident memory of the whole run.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import memory, servers, stores, vllm_cpu
from harness.stores import BUCKET

Arguments = dict[str, Any]
_TIME_LIMIT_SECONDS = 900


def _aiotensor(name: str, is_encrypted: bool = False) -> Callable[[Path], Arguments]:
    def prepare(scratch: Path) -> Arguments:
        from aiotensor.integrations.vllm import engine_args

        key_env = "BENCHMARK_KEY" if is_encrypted else None
        return engine_args(f"s3://{BUCKET}/{name}", key_env=key_env, folder=scratch)

    return prepare


def _download(scratch: Path, *, with_weights: bool) -> str:
    """Copy the model folder from the bucket as the AWS command line would, in parallel ranges."""
    import boto3

    client = boto3.client("s3")
    keys = [
        item["Key"] for item in client.list_objects_v2(Bucket=BUCKET, Prefix="folder/")["Contents"]
    ]
    keys = [key for key in keys if with_weights or not key.endswith(".safetensors")]
    with ThreadPoolExecutor() as pool:
        paths = [str(scratch / Path(key).name) for key in keys]
        list(pool.map(client.download_file, [BUCKET] * len(keys), keys, paths))
    return str(scratch)


def _stock(scratch: Path) -> Arguments:
    return {"model": _download(scratch, with_weights=True)}


def _runai(scratch: Path) -> Arguments:
    """Fetch the small files here, with the code that vLLM runs for a model at an s3:// URL."""
    from vllm.transformers_utils.runai_utils import runai_pull_files

    url = f"s3://{BUCKET}/folder/"
    runai_pull_files(url, str(scratch), None, ["*.safetensors"])
    return {"model": str(scratch), "model_weights": url, "load_format": "runai_streamer"}


def _tensorizer(scratch: Path) -> Arguments:
    """Use vLLM's tensorizer loader, with the step added that it lacks on a CPU.

    That loader never calls `process_weights_after_loading`, which sets up the CPU's linear layers.
    The first request therefore fails with "no attribute 'cpu_linear'".
    """
    from vllm.model_executor import model_loader

    @model_loader.register_model_loader("tensorizer")
    class Loader(model_loader.TensorizerLoader):
        load_model = model_loader.BaseModelLoader.load_model

    options = {
        "tensorizer_uri": f"s3://{BUCKET}/model.tensors",
        "s3_endpoint": os.environ["AWS_ENDPOINT_URL"],
        "s3_access_key_id": os.environ["AWS_ACCESS_KEY_ID"],
        "s3_secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"],
        "stream_kwargs": {"force_http": True, "s3_signature_version": "s3v4"},
        "deserialization_kwargs": {"num_readers": 2},
    }
    return {
        "model": _download(scratch, with_weights=False),
        "load_format": "tensorizer",
        "model_loader_extra_config": options,
    }


CASES: dict[str, Callable[[Path], Arguments]] = {
    "aiotensor": _aiotensor("plain.aiot"),
    "aiotensor-encrypted": _aiotensor("encrypted.aiot", is_encrypted=True),
    "aiotensor-safetensors": _aiotensor("folder/"),
    "download-then-stock": _stock,
    "runai-streamer": _runai,
    "tensorizer": _tensorizer,
}


def _run_case(name: str, scratch: Path) -> None:
    """Start an engine in this process, and write the run's figures to `scratch`."""
    # The clients' imports count towards the first token, but not towards the weights.
    import boto3  # noqa: F401
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    (scratch / "model").mkdir()
    start = time.monotonic()
    arguments = CASES[name](scratch / "model")
    figures = {"weights_seconds": time.monotonic() - start}

    load_config = EngineArgs(**copy.deepcopy(arguments)).create_load_config()
    _measure_load(type(get_model_loader(load_config)), figures)
    llm = LLM(**vllm_cpu.ENGINE_OPTIONS | arguments)
    sampling = SamplingParams(temperature=0, max_tokens=1)
    [output] = llm.generate(vllm_cpu.PROMPT, sampling, use_tqdm=False)
    figures["first_token_at"] = time.monotonic()  # all processes share this clock
    figures["peak_nbytes"] = max(figures["peak_nbytes"], memory.peak_nbytes())
    (scratch / "figures.json").write_text(json.dumps([output.outputs[0].text, figures]))


def _measure_load(loader_class: Any, figures: dict[str, float]) -> None:
    """Make the loader's `load_weights` record its time and its memory in `figures`."""
    load_weights = loader_class.load_weights

    def measured(*args: Any, **kwargs: Any) -> None:
        figures["peak_nbytes"] = memory.peak_nbytes()
        before, start = memory.reset_peak(), time.monotonic()
        load_weights(*args, **kwargs)
        figures["weights_seconds"] += time.monotonic() - start
        figures["load_nbytes"] = memory.peak_nbytes() - before

    loader_class.load_weights = measured


def _launch(name: str) -> dict[str, float]:
    """Run a case in a new interpreter, check its token, and return its figures."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", __spec__.name, name, "--run-in", scratch]
        start = time.monotonic()
        run = subprocess.run(
            command,
            env=os.environ | vllm_cpu.ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=_TIME_LIMIT_SECONDS,
        )
        if run.returncode:
            raise SystemExit(f"{name} failed:\n{run.stderr[-4000:]}")
        token, figures = json.loads(Path(scratch, "figures.json").read_text())
    if token != " Spain":
        raise SystemExit(f"{name} gave the wrong first token: {token!r}")
    return figures | {"first_token_seconds": figures["first_token_at"] - start}


def _publish(model: Path, minio: stores.Service) -> None:
    """Put the model in the bucket, in the form that each loader reads."""
    from tensorizer import TensorSerializer

    import aiotensor

    key = aiotensor.generate_key()
    os.environ["BENCHMARK_KEY"] = key.hex()
    aiotensor.sync.convert(model, f"s3://{BUCKET}/plain.aiot", files=True)
    aiotensor.sync.convert(model, f"s3://{BUCKET}/encrypted.aiot", files=True, new_key=key)
    serializer = TensorSerializer(str(model.parent / "model.tensors"))
    serializer.write_state_dict(aiotensor.sync.load(model))
    serializer.close()
    objects = {f"folder/{path.name}": path for path in model.iterdir()}
    for name, path in (objects | {"model.tensors": model.parent / "model.tensors"}).items():
        minio.client.put_object(Bucket=BUCKET, Key=name, Body=path.read_bytes())


def _print_table(runs: dict[str, list[dict[str, float]]]) -> None:
    medians = {
        name: {figure: statistics.median(run[figure] for run in own) for figure in own[0]}
        for name, own in runs.items()
    }
    first_name, first = next(iter(medians.items()))
    print(f"\nEach ratio is the loader's time divided by that of {first_name}.\n")
    print("| Loader | First token, s | Ratio | Weights, s | Ratio | Load MiB | Peak MiB |")
    print("|---|---|---|---|---|---|---|")
    for name, figures in medians.items():
        cells = [name]
        for figure in ("first_token_seconds", "weights_seconds"):
            cells += [f"{figures[figure]:.2f}", f"{figures[figure] / first[figure]:.1f}"]
        cells += [f"{figures[figure] / 2**20:,.0f}" for figure in ("load_nbytes", "peak_nbytes")]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--run-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.run_in:
        _run_case(names[0], options.run_in)
        return

    servers.keep_clients_on_loopback()
    with tempfile.TemporaryDirectory() as scratch, stores.minio(Path(scratch)) as minio:
        os.environ.update(
            AWS_ENDPOINT_URL=minio.url,
            S3_ENDPOINT_URL=minio.url,  # tensorizer's default is an outside server
            RUNAI_STREAMER_S3_ENDPOINT=minio.url,
            RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
        )
        _publish(vllm_cpu.copy_model(Path(scratch, "model")), minio)
        if options.rounds > 1:  # a single round only shows that the cases work
            _launch("download-then-stock")  # fills the page cache and vLLM's own caches
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
        for number in range(options.rounds):
            shift = number % len(names)
            for name in names[shift:] + names[:shift]:
                runs[name].append(_launch(name))
                print(f"round {number + 1}, {name}: {runs[name][-1]}", file=sys.stderr)
    _print_table(runs)


if __name__ == "__main__":
    main()
