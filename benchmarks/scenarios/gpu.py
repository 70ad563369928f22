"""These need a GPU, so run only when named."""

from benchmarks import loaders
from benchmarks.scenario import Scenario
from benchmarks.scenarios.local import OURS, SAFETENSORS, SAVERS

_CUDA = {"device": "cuda"}

SCENARIOS = [
    Scenario(
        "cuda",
        "Load 1 GB from a cached file to a GPU",
        lambda shop: shop.files("1GB", "aiot", "ours.safetensors", "safetensors", "pt") | _CUDA,
        [*OURS, *SAFETENSORS, loaders.TORCH_LOAD, loaders.FILE_PROBE, loaders.PINNED_PROBE],
        by_default=False,
    ),
    Scenario(
        "cuda-tensorizer",
        "Load 1 GB from a cached file to a GPU, against tensorizer",
        lambda shop: shop.files("1GB", "aiot", "tensors") | _CUDA,
        [OURS[0], *map(loaders.tensorizer, (4, 8))],
        by_default=False,
    ),
    Scenario(
        "cuda-save",
        "Save 1 GB durably from a GPU",
        lambda shop: shop.saving("1GB") | _CUDA,
        SAVERS[:2],
        by_default=False,
    ),
]
