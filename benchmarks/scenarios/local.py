"""Files."""

import torch

from benchmarks import loaders, savers
from benchmarks.scenario import Scenario
from benchmarks.workshop import write_safetensors, write_tensorizer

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

SCENARIOS = [
    Scenario(
        "file",
        "Load 1 GB from a cached file",
        lambda shop: shop.files("1GB", *_FORMATS),
        [*OURS, *_PEERS, loaders.FILE_PROBE],
    ),
    Scenario(
        "small",
        "Load 30,000 tensors of 4 KiB from a cached file",
        lambda shop: shop.files("small", *_FORMATS[:3]),
        [*OURS, *SAFETENSORS],
    ),
    Scenario("save", "Save 1 GB durably", lambda shop: shop.saving("1GB"), SAVERS),
]
