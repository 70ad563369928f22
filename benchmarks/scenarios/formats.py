"""Other projects' formats, against their own libraries. Burn's cannot be called from Python."""

import subprocess
import sys
from functools import partial
from typing import Any

import torch

import aiotensor
from benchmarks import loaders
from benchmarks.loaders import Job, import_ours
from benchmarks.scenario import Contender, Params, Scenario


def _verifying_tensorizer(readers: int) -> Contender:
    def prepare(params: Params) -> Job:
        from tensorizer import TensorDeserializer

        path, options = f"{params['stem']}.tensors", {"num_readers": readers, "verify_hash": True}
        return lambda: dict(TensorDeserializer(path, device="cpu", **options))

    return Contender(f"tensorizer, {readers} readers", "peer", prepare)


def _tvm(params: Params) -> Job:
    from tvm.runtime import load_param_dict_from_file

    def load() -> dict[str, Any]:
        loaded = load_param_dict_from_file(f"{params['stem']}.params")
        return {str(name): torch.from_dlpack(tensor) for name, tensor in loaded.items()}

    return load


def _onnx(params: Params) -> Job:
    import onnx

    return lambda: [onnx.load(f"{params['stem']}.onnx")]


def _pair(name: str, title: str, suffix: str, *peers: Contender, **options: Any) -> Scenario:
    ours = loaders.ours("aiotensor", suffix, **options)
    return Scenario(
        name,
        f"Load 1 GB from a cached {title}",
        lambda shop: shop.files("1GB", suffix),
        [ours, *peers],
    )


def _convert(params: Params) -> Job:
    import_ours(params)
    source, output = f"{params['stem']}.safetensors", f"{params['output']}.aiot"
    return partial(aiotensor.convert, source, output)


def _inspect(params: Params) -> Job:
    command = [sys.executable, "-m", "aiotensor", "inspect", f"{params['stem']}.aiot"]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


SCENARIOS = [
    _pair(
        "pytorch", "torch.save file, its CRCs checked by aiotensor only", "pt", loaders.TORCH_LOAD
    ),
    _pair(
        "legacy", "torch.save file of the old layout", "legacy.pt", loaders.torch_load("legacy.pt")
    ),
    _pair("tensors", ".tensors file, unverified", "tensors", loaders.tensorizer(2), verify=False),
    _pair(
        "tensors-verified",
        ".tensors file, verified",
        "tensors",
        *map(_verifying_tensorizer, (2, 4)),
    ),
    _pair("tvm", "TVM file", "params", Contender("TVM", "peer", _tvm)),
    _pair("onnx", "ONNX model with external data", "onnx", Contender("onnx.load", "peer", _onnx)),
    _pair("burnpack", "Burnpack file", "bpk"),
    Scenario(
        "convert",
        "Convert 4 GB from safetensors to .aiot; the largest tensor has 125 MiB",
        lambda shop: shop.files("4GB", "safetensors") | shop.saving("4GB"),
        [Contender("aiotensor", "ours", _convert)],
        most_rounds=1,
    ),
    Scenario(
        "inspect",
        "Run `aiotensor inspect`, from the interpreter's start to its exit",
        lambda shop: shop.files("1GB", "aiot"),
        [Contender("aiotensor", "reference", _inspect)],
    ),
]
