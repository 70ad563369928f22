"""Loads other projects' formats, compared with those projects' own libraries.

Burnpack has no peer, because Burn cannot be called from Python. `convert` and `inspect` are
measured here too.
"""

import subprocess
import sys
from functools import partial
from typing import Any

import torch

import aiotensor
from benchmarks import loaders
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall


def _verifying_tensorizer(readers: int) -> Case:
    def prepare(params: Params) -> TimedCall:
        from tensorizer import TensorDeserializer

        path = f"{params['stem']}.tensors"
        options = {"num_readers": readers, "verify_hash": True}
        return lambda: dict(TensorDeserializer(path, device="cpu", **options))

    return Case(f"tensorizer, {readers} readers", "peer", prepare)


def _prepare_tvm(params: Params) -> TimedCall:
    from tvm.runtime import load_param_dict_from_file

    def load() -> dict[str, Any]:
        loaded = load_param_dict_from_file(f"{params['stem']}.params")
        return {str(name): torch.from_dlpack(tensor) for name, tensor in loaded.items()}

    return load


def _prepare_onnx(params: Params) -> TimedCall:
    import onnx

    return lambda: [onnx.load(f"{params['stem']}.onnx")]


def _format_scenario(name: str, title: str, suffix: str, *peers: Case, **options: Any) -> Scenario:
    """Return a scenario in which aiotensor, with `options`, and the peers load the same file."""
    ours = loaders.aiotensor_load("aiotensor", suffix, **options)
    return Scenario(
        name,
        f"Load 1 GB from a cached {title}",
        lambda fixtures: fixtures.files("1GB", suffix),
        [ours, *peers],
    )


def _prepare_convert(params: Params) -> TimedCall:
    import_aiotensor(params)
    source, output = f"{params['stem']}.safetensors", f"{params['output']}.aiot"
    return partial(aiotensor.convert, source, output)


def _prepare_inspect(params: Params) -> TimedCall:
    command = [sys.executable, "-m", "aiotensor", "inspect", f"{params['stem']}.aiot"]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


SCENARIOS = [
    _format_scenario(
        "pytorch", "torch.save file, its CRCs checked by aiotensor only", "pt", loaders.TORCH_LOAD
    ),
    _format_scenario(
        "legacy", "torch.save file of the old layout", "legacy.pt", loaders.torch_load("legacy.pt")
    ),
    _format_scenario(
        "tensors", ".tensors file, unverified", "tensors", loaders.tensorizer(2), verify=False
    ),
    _format_scenario(
        "tensors-verified",
        ".tensors file, verified",
        "tensors",
        *map(_verifying_tensorizer, (2, 4)),
    ),
    _format_scenario("tvm", "TVM file", "params", Case("TVM", "peer", _prepare_tvm)),
    _format_scenario(
        "onnx", "ONNX model with external data", "onnx", Case("onnx.load", "peer", _prepare_onnx)
    ),
    _format_scenario("burnpack", "Burnpack file", "bpk"),
    Scenario(
        "convert",
        "Convert 4 GB from safetensors to .aiot; the largest tensor has 125 MiB",
        lambda fixtures: fixtures.files("4GB", "safetensors") | fixtures.save_params("4GB"),
        [Case("aiotensor", "ours", _prepare_convert)],
        max_rounds=1,
    ),
    Scenario(
        "inspect",
        "Run `aiotensor inspect`, from the interpreter's start to its exit",
        lambda fixtures: fixtures.files("1GB", "aiot"),
        [Case("aiotensor", "reference", _prepare_inspect)],
    ),
]
