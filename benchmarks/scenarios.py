"""Every benchmark, and who takes part in it."""

import torch

from benchmarks import loaders, responsiveness, savers
from benchmarks.scenario import Params, Scenario
from benchmarks.workshop import Workshop, write_safetensors, write_tensorizer

_EVERY_FORMAT = ("aiot", "ours.safetensors", "safetensors", "tensors", "pt")
_OURS = [
    loaders.ours("aiotensor, .aiot", "aiot"),
    loaders.ours("aiotensor, .safetensors", "ours.safetensors"),
]
_SAFETENSORS = [loaders.safetensors("mmap"), loaders.safetensors("pread")]
_SAVERS = [
    savers.ours("aiotensor, .aiot", "aiot"),
    savers.ours("aiotensor, .safetensors", "safetensors"),
    savers.then_fsync("safetensors", "safetensors.torch", write_safetensors),
    savers.then_fsync("tensorizer", "tensorizer", write_tensorizer),
    savers.then_fsync("torch.save", "torch", torch.save),
    savers.then_fsync("limit probe: write", "os", savers.write_bare, "probe"),
]


def _served(shop: Workshop, url: str) -> Params:
    files = shop.files("1GB", "aiot", "tensors")
    return files | {"stem": f"{url}/1GB", "drivers": ["http.driver"]}


def _saving(shop: Workshop) -> Params:
    return shop.files("1GB") | {"output": str(shop.folder / "output")}


SCENARIOS = [
    Scenario(
        "file",
        "Load 1 GB from a cached file",
        lambda shop: shop.files("1GB", *_EVERY_FORMAT),
        [
            *_OURS,
            *_SAFETENSORS,
            *map(loaders.tensorizer, (2, 4)),
            loaders.TORCH_LOAD,
            loaders.FILE_PROBE,
        ],
    ),
    Scenario(
        "http",
        "Load 1 GB from nginx",
        lambda shop: _served(shop, shop.nginx.url),
        [_OURS[0], *map(loaders.tensorizer, (2, 4, 8)), loaders.http_probe(4)],
    ),
    Scenario(
        "small",
        "Load 30,000 tensors of 4 KiB from a cached file",
        lambda shop: shop.files("small", "aiot", "ours.safetensors", "safetensors"),
        [*_OURS, *_SAFETENSORS],
    ),
    Scenario("save", "Save 1 GB durably", _saving, _SAVERS),
    Scenario(
        "cancel",
        "Cancel a load of 1 GB: the time until it returns",
        lambda shop: shop.files("1GB", "aiot") | {"served": f"{shop.nginx.url}/1GB"},
        [
            responsiveness.cancelled_half_way("from a file, half way", "stem"),
            responsiveness.cancelled_half_way("from nginx, half way", "served"),
            responsiveness.STALLED,
        ],
    ),
    Scenario(
        "cuda",
        "Load 1 GB from a cached file to a GPU",
        lambda shop: shop.files("1GB", *_EVERY_FORMAT[:3], "pt") | {"device": "cuda"},
        [*_OURS, *_SAFETENSORS, loaders.TORCH_LOAD, loaders.FILE_PROBE, loaders.PINNED_PROBE],
        by_default=False,
    ),
    Scenario(
        "cuda-tensorizer",
        "Load 1 GB from a cached file to a GPU, against tensorizer",
        lambda shop: shop.files("1GB", "aiot", "tensors") | {"device": "cuda"},
        [_OURS[0], *map(loaders.tensorizer, (4, 8))],
        by_default=False,
    ),
    Scenario(
        "cuda-save",
        "Save 1 GB durably from a GPU",
        lambda shop: _saving(shop) | {"device": "cuda"},
        [_SAVERS[0], _SAVERS[2]],
        by_default=False,
    ),
]

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
