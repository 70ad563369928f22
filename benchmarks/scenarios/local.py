"""Loads and saves local files."""

import torch

from benchmarks import loaders, peers, savers
from benchmarks.fixtures import REAL_MODEL, Fixtures, write_safetensors, write_tensorizer
from benchmarks.scenario import Params, Scenario

AIOTENSOR = [
    loaders.aiotensor_load("aiotensor, .aiot", "aiot"),
    loaders.aiotensor_load("aiotensor, .safetensors", "ours.safetensors"),
]
SAFETENSORS = [loaders.safetensors("mmap"), loaders.safetensors("pread")]
SAVERS = [
    savers.aiotensor_save("aiotensor, .aiot", "aiot"),
    savers.with_fsync("safetensors", "safetensors.torch", write_safetensors),
    savers.aiotensor_save("aiotensor, .safetensors", "safetensors"),
    savers.with_fsync("tensorizer", "tensorizer", write_tensorizer),
    savers.with_fsync("torch.save", "torch", torch.save),
    savers.with_fsync("limit probe: write", "os", savers.write_raw_bytes, "probe"),
]
_PEERS = [
    *SAFETENSORS,
    *map(loaders.tensorizer, (2, 4)),
    loaders.RUNAI,
    loaders.TORCH_LOAD,
    peers.FLASHPACK,
    peers.fastsafetensors(2),
]
_SUFFIXES = ("aiot", "ours.safetensors", "safetensors", "tensors", "pt", "flashpack")


def _setup_uncached(fixtures: Fixtures) -> Params:
    files = fixtures.files("1GB", "aiot", "safetensors", "tensors", "flashpack")
    return files | {"cached_paths": [], "uncached_paths": files["cached_paths"]}


SCENARIOS = [
    Scenario(
        "file",
        "Load 1 GB from a cached file",
        lambda fixtures: fixtures.files("1GB", *_SUFFIXES),
        [*AIOTENSOR, *_PEERS, loaders.FILE_PROBE],
    ),
    Scenario(
        "cold",
        "Load 1 GB from a file that is not in the page cache",
        _setup_uncached,
        [
            AIOTENSOR[0],
            SAFETENSORS[0],
            *map(loaders.tensorizer, (4, 8)),
            loaders.RUNAI,
            peers.FLASHPACK,
            *map(peers.fastsafetensors, (2, 8)),
            loaders.DISK_PROBE,
        ],
    ),
    Scenario(
        "small",
        "Load 30,000 tensors of 4 KiB from a cached file",
        lambda fixtures: fixtures.files(
            "small", "aiot", "ours.safetensors", "safetensors", "flashpack"
        ),
        [
            *AIOTENSOR,
            *SAFETENSORS,
            peers.FLASHPACK,
            peers.fastsafetensors(2),
            loaders.TENSORS_PROBE,
        ],
    ),
    Scenario(
        "real",
        f"Load {REAL_MODEL} from a cached file",
        lambda fixtures: fixtures.files("real", "aiot", "safetensors", "tensors", "flashpack"),
        [
            AIOTENSOR[0],
            loaders.aiotensor_load("aiotensor, the hub's file (no checksums)", "safetensors"),
            *SAFETENSORS,
            loaders.tensorizer(2),
            peers.FLASHPACK,
            peers.fastsafetensors(2),
        ],
    ),
    Scenario(
        "many",
        "Load 300,000 tensors of 4 KiB from a cached file",
        lambda fixtures: fixtures.files("many", "aiot", "safetensors"),
        [AIOTENSOR[0], SAFETENSORS[1]],
        max_rounds=3,
    ),
    Scenario(
        "large",
        "Load 10 GB from a cached file, which needs 22 GB of memory",
        lambda fixtures: fixtures.files("10GB", "aiot"),
        [AIOTENSOR[0], loaders.FILE_PROBE],
        run_by_default=False,
        max_rounds=3,
    ),
    Scenario("save", "Save 1 GB durably", lambda fixtures: fixtures.save_params("1GB"), SAVERS),
]
