"""Loads other projects' formats, compared with those projects' own libraries.

Burnpack has no peer, because Burn cannot be called from Python. `convert` and `inspect` are
measured here too.
"""

import subprocess
import sys
import warnings
from functools import partial
from typing import Any

import numpy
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


def _prepare_gguf(params: Params) -> TimedCall:
    import gguf

    def load() -> dict[str, torch.Tensor]:
        # The reader maps the file, so each tensor is copied out to make it own its memory.
        tensors = gguf.GGUFReader(f"{params['stem']}.gguf").tensors
        return {t.name: torch.from_numpy(numpy.array(t.data)).view(torch.bfloat16) for t in tensors}

    return load


def _prepare_gguf_with_torch(params: Params) -> TimedCall:
    import gguf

    def load() -> dict[str, torch.Tensor]:
        # torch copies on several threads. The mode "c" gives it the writable arrays that it needs.
        tensors = gguf.GGUFReader(f"{params['stem']}.gguf", "c").tensors
        return {t.name: torch.from_numpy(t.data).view(torch.bfloat16).clone() for t in tensors}

    return load


def _dcp_load(suffix: str) -> Case:
    """Return the case for `dcp.load`. It fills new tensors, and their shapes are given for free."""

    def prepare(params: Params) -> TimedCall:
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is")
        folder = f"{params['stem']}.{suffix}"
        records = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata

        def load() -> dict[str, torch.Tensor]:
            state = {n: torch.empty(r.size, dtype=r.properties.dtype) for n, r in records.items()}
            dcp.load(state, checkpoint_id=folder, no_dist=True)
            return state

        return load

    return Case("dcp.load", "peer", prepare)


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
    _format_scenario(
        "gguf",
        "GGUF file",
        "gguf",
        Case("gguf, copied by NumPy", "peer", _prepare_gguf),
        Case("gguf, copied by torch", "peer", _prepare_gguf_with_torch),
    ),
    _format_scenario(
        "dcp",
        "DCP folder of 1 rank, its CRCs checked by aiotensor only",
        "1.dcp",
        _dcp_load("1.dcp"),
    ),
    _format_scenario(
        "dcp-sharded",
        "DCP folder of 4 ranks, its CRCs checked by aiotensor only",
        "4.dcp",
        _dcp_load("4.dcp"),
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
