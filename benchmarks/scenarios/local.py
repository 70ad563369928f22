"""Files."""

import torch

from benchmarks import loaders, savers
from benchmarks.scenario import Params, Scenario
from benchmarks.workshop import Workshop, write_safetensors, write_tensorizer

OURS = [
    loaders.ours("aiotensor, .aiot", "aiot"),
    loaders.ours("aiotensor, .safetensors", "ours.safetensors"),
]
SAFETENSORS = [loaders.safetensors("mmap"), loaders.safetensors("pread")]
SAVERS = [
    savers.ours("aiotensor, .aiot", "aiot"),
    savers.then_fsync("safetensors", "safetensors.torch", write_safetensors),
    savers.ours("aiotensor, .safetensors", "safetensors"),
    savers.then_fsync("tensorizer", "tensorizer", write_tensorizer),
    savers.then_fsync("torch.save", "torch", torch.save),
    savers.then_fsync("limit probe: write", "os", savers.write_bare, "probe"),
]
_PEERS = [*SAFETENSORS, *map(loaders.tensorizer, (2, 4)), loaders.RUNAI, loaders.TORCH_LOAD]
_FORMATS = ("aiot", "ours.safetensors", "safetensors", "tensors", "pt")


def _uncached(shop: Workshop) -> Params:
    files = shop.files("1GB", "aiot", "safetensors", "tensors")
    return files | {"warm": [], "evicted": files["warm"]}


SCENARIOS = [
    Scenario(
        "file",
        "Load 1 GB from a cached file",
        lambda shop: shop.files("1GB", *_FORMATS),
        [*OURS, *_PEERS, loaders.FILE_PROBE],
    ),
    Scenario(
        "cold",
        "Load 1 GB from a file that is not in the page cache",
        _uncached,
        [
            OURS[0],
            SAFETENSORS[0],
            *map(loaders.tensorizer, (4, 8)),
            loaders.RUNAI,
            loaders.DISK_PROBE,
        ],
    ),
    Scenario(
        "small",
        "Load 30,000 tensors of 4 KiB from a cached file",
        lambda shop: shop.files("small", *_FORMATS[:3]),
        [*OURS, *SAFETENSORS, loaders.TENSORS_PROBE],
    ),
    Scenario(
        "many",
        "Load 300,000 tensors of 4 KiB from a cached file",
        lambda shop: shop.files("many", "aiot", "safetensors"),
        [OURS[0], SAFETENSORS[1]],
        most_rounds=3,
    ),
    Scenario(
        "large",
        "Load 10 GB from a cached file, which needs 22 GB of memory",
        lambda shop: shop.files("10GB", "aiot"),
        [OURS[0], loaders.FILE_PROBE],
        by_default=False,
        most_rounds=3,
    ),
    Scenario("save", "Save 1 GB durably", lambda shop: shop.saving("1GB"), SAVERS),
]
