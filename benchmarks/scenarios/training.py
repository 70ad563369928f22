"""How long training stands still for a checkpoint, and how long until that is on disk.

Each run saves three times, with a pause that lets the previous save end, and reports the last.
"""

import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from benchmarks import savers
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Role, Scenario, TimedCall

Saver = Callable[[dict[str, torch.Tensor], int], Callable[[], object]]
"""Takes the state and the step. Returns when training can go on, with a function to wait with."""


@contextmanager
def _manager(params: Params, folder: str) -> Iterator[Saver]:
    with import_aiotensor(params).sync.CheckpointManager(folder, keep=3) as run:

        def save(state: dict[str, torch.Tensor], step: int) -> Callable[[], object]:
            run.save(state, step)
            return run.wait

        yield save


@contextmanager
def _torch_save(params: Params, folder: str) -> Iterator[Saver]:
    def save(state: dict[str, torch.Tensor], step: int) -> Callable[[], object]:
        torch.save(state, path := f"{folder}/{step}.pt")

        def sync() -> None:  # this need not stop training
            with open(path, "rb") as file:
                os.fsync(file.fileno())

        return sync

    yield save


def _async_save(*, caches: bool) -> Callable[[Params, str], AbstractContextManager[Saver]]:
    @contextmanager
    def saver(params: Params, folder: str) -> Iterator[Saver]:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import staging

        warnings.filterwarnings("ignore", "torch.distributed is")
        # A stager keeps its buffers if it is used again. Its defaults are for GPUs.
        options = staging.StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
        stager = staging.DefaultStager(options) if caches else None

        def save(state: dict[str, torch.Tensor], step: int) -> Callable[[], object]:
            # This syncs its files by default.
            future: Any = dcp.async_save(
                state, checkpoint_id=f"{folder}/{step}", async_stager=stager
            )
            return future.result

        yield save

    return saver


@contextmanager
def _clone(params: Params, folder: str) -> Iterator[Saver]:
    def save(state: dict[str, torch.Tensor], step: int) -> Callable[[], object]:
        return {name: tensor.clone() for name, tensor in state.items()}.clear

    yield save


@contextmanager
def _copy(params: Params, folder: str) -> Iterator[Saver]:
    buffers: dict[str, torch.Tensor] = {}

    def save(state: dict[str, torch.Tensor], step: int) -> Callable[[], object]:
        for name, tensor in state.items():
            if name not in buffers:
                buffers[name] = torch.empty_like(tensor)
            buffers[name].copy_(tensor)
        return lambda: None

    yield save


def _case(name: str, role: Role, new_saver: Any, *, until_durable: bool) -> Case:
    def prepare(params: Params) -> TimedCall:
        state, folder = savers.create_state(params), f"{params['output']}-run"

        def run() -> float:
            os.mkdir(folder)
            try:
                with new_saver(params, folder) as save:
                    for step in range(3):
                        start = time.perf_counter()
                        wait = save(state, step)
                        stall = time.perf_counter() - start
                        wait()
                        total = time.perf_counter() - start
            finally:
                shutil.rmtree(folder)
                os.sync()
            return total if until_durable else stall

        return run

    return Case(name, role, prepare)


_SAVERS: list[tuple[str, Role, Any]] = [
    ("CheckpointManager", "reference", _manager),
    ("torch.save", "peer", _torch_save),
    ("dcp.async_save", "peer", _async_save(caches=False)),
    ("dcp.async_save, reusing its buffers", "peer", _async_save(caches=True)),
]
_COPIES: list[tuple[str, Role, Any]] = [
    ("a copy into new tensors", "probe", _clone),
    ("a copy into the same buffers", "probe", _copy),
]

SCENARIOS = [
    Scenario(
        "stall",
        "The time that training stands still for a checkpoint of 1 GB",
        lambda fixtures: fixtures.save_params("1GB"),
        [_case(*saver, until_durable=False) for saver in _SAVERS + _COPIES],
        run_by_default=False,
    ),
    Scenario(
        "durable",
        "The time until a checkpoint of 1 GB is on disk",
        lambda fixtures: fixtures.save_params("1GB"),
        [_case(*saver, until_durable=True) for saver in _SAVERS],
        run_by_default=False,
    ),
]
