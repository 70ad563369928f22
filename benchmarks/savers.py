"""The ways to save durably: a peer's own call, then fsync."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.loaders import Job, import_ours
from benchmarks.scenario import Contender, Params, Role
from benchmarks.workshop import MODELS


def state_for(params: Params) -> dict[str, torch.Tensor]:
    device = params.get("device", "cpu")
    return {name: tensor.to(device) for name, tensor in MODELS[params["model"]]().items()}


def ours(name: str, suffix: str, **options: Any) -> Contender:
    def prepare(params: Params) -> Job:
        aiotensor = import_ours(params)
        url = f"{params['output']}.{suffix}"
        storage = params.get("storage_options")
        return partial(aiotensor.save, state_for(params), url, storage_options=storage, **options)

    return Contender(name, "ours", prepare)


def then_fsync(
    name: str, module: str, write: Callable[[Any, Path], Any], role: Role = "peer"
) -> Contender:
    def prepare(params: Params) -> Job:
        __import__(module)
        state, path = state_for(params), Path(f"{params['output']}.peer")

        def save() -> None:
            write(state, path)
            with path.open("rb") as file:
                os.fsync(file.fileno())

        return save

    return Contender(f"{name} + fsync", role, prepare)


def write_bare(state: dict[str, torch.Tensor], path: Path) -> None:
    with path.open("wb") as file:
        for tensor in state.values():
            file.write(tensor.cpu().view(torch.uint8).numpy())
