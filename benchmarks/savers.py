"""The save cases. aiotensor saves durably by default, so every other case ends with fsync."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.fixtures import MODELS
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Role, TimedCall


def create_state(params: Params) -> dict[str, torch.Tensor]:
    device = params.get("device", "cpu")
    return {name: tensor.to(device) for name, tensor in MODELS[params["model"]]().items()}


def aiotensor_save(name: str, suffix: str, **options: Any) -> Case:
    """Return a case that calls `aiotensor.save` on `<output>.<suffix>`, with `options`."""

    def prepare(params: Params) -> TimedCall:
        aiotensor = import_aiotensor(params)
        url = f"{params['output']}.{suffix}"
        storage = params.get("storage_options")
        return partial(
            aiotensor.save, create_state(params), url, storage_options=storage, **options
        )

    return Case(name, "ours", prepare)


def with_fsync(
    name: str, module: str, write: Callable[[Any, Path], Any], role: Role = "peer"
) -> Case:
    """Return a case that times `write(state, path)` and an fsync, after importing `module`."""

    def prepare(params: Params) -> TimedCall:
        importlib.import_module(module)
        state, path = create_state(params), Path(f"{params['output']}.peer")

        def save() -> None:
            write(state, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())

        return save

    return Case(f"{name} + fsync", role, prepare)


def write_raw_bytes(state: dict[str, torch.Tensor], path: Path) -> None:
    """Write only the tensors' bytes, with no index or checksums. This is the probe for saves."""
    with path.open("wb") as file:
        for tensor in state.values():
            file.write(tensor.cpu().view(torch.uint8).numpy())
