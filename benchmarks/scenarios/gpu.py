"""Loads to a GPU and saves from one. These scenarios run only when they are named."""

from benchmarks import loaders
from benchmarks.scenario import Scenario
from benchmarks.scenarios.local import AIOTENSOR, SAFETENSORS, SAVERS

_CUDA = {"device": "cuda"}

SCENARIOS = [
    Scenario(
        "cuda",
        "Load 1 GB from a cached file to a GPU",
        lambda fixtures: (
            fixtures.files("1GB", "aiot", "ours.safetensors", "safetensors", "pt") | _CUDA
        ),
        [*AIOTENSOR, *SAFETENSORS, loaders.TORCH_LOAD, loaders.FILE_PROBE, loaders.PINNED_PROBE],
        run_by_default=False,
    ),
    Scenario(
        "cuda-tensorizer",
        "Load 1 GB from a cached file to a GPU, against tensorizer",
        lambda fixtures: fixtures.files("1GB", "aiot", "tensors") | _CUDA,
        [AIOTENSOR[0], *map(loaders.tensorizer, (4, 8))],
        run_by_default=False,
    ),
    Scenario(
        "cuda-save",
        "Save 1 GB durably from a GPU",
        lambda fixtures: fixtures.save_params("1GB") | _CUDA,
        SAVERS[:2],
        run_by_default=False,
    ),
]
