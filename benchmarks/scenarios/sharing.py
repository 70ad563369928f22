"""Loads through a warm cache, and loads in several processes that share one download."""

import asyncio
import re
from pathlib import Path
from typing import Any

import torch

import aiotensor
from benchmarks import loaders
from benchmarks.fixtures import Fixtures
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall
from harness import memory, models, ranks

_RANKS = 4


def _setup_warm_cache(fixtures: Fixtures) -> Params:
    url, cache = f"{fixtures.nginx.url}/1GB.aiot", fixtures.scratch("cache")
    files = fixtures.files("1GB", "aiot")
    with aiotensor.sync.Client(cache_dir=cache) as client:
        aiotensor.sync.verify(url, client=client)
    paths = [*files["cached_paths"], *map(str, cache.glob("*.cache"))]
    return files | {
        "url": url,
        "cache": str(cache),
        "cached_paths": paths,
        "drivers": ["file", "http"],
    }


def _prepare_cached_load(params: Params) -> TimedCall:
    import_aiotensor(params)

    async def load() -> Any:
        async with aiotensor.Client(cache_dir=params["cache"]) as client:
            return await aiotensor.load(params["url"], client=client)

    return load


def _load_on_rank(rank: int, method: str, params: Params) -> int:
    """Load the model by `method`. Returns the rank's added peak memory, less its tensors."""
    url, resident_before = params["url"], memory.reset_peak()
    if method == "distributed.load":
        state = aiotensor.sync.distributed.load(url)
    elif method == "row shards":
        state = _load_row_shards(url)
    else:
        with aiotensor.sync.Client(cache_dir=params["cache"]) as client:
            state = aiotensor.sync.load(url, client=client)
    added = memory.peak_nbytes() - resident_before - sum(tensor.nbytes for tensor in state.values())
    assert method == "row shards" or models.fingerprint(state) == params["fingerprint"]
    return added


def _load_row_shards(url: str) -> dict[str, torch.Tensor]:
    """Fill an FSDP2 module, and return this rank's shard of each tensor."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with aiotensor.sync.open(url) as checkpoint:
        infos = checkpoint.tensors.items()
    empty = {
        name: torch.empty(info.shape, dtype=torch.bfloat16, device="meta") for name, info in infos
    }
    module = fully_shard(models.as_module(empty), mesh=init_device_mesh("cpu", (_RANKS,)))
    aiotensor.sync.load_into(module, url)
    return {name: tensor.to_local() for name, tensor in module.state_dict().items()}


def _ranks_case(method: str) -> Case:
    """Return a case that loads on every rank, and sums the bytes sent in nginx's access log."""

    def prepare(params: Params) -> TimedCall:
        async def run() -> str:
            log = Path(params["log"])
            log_offset = log.stat().st_size
            added = await asyncio.to_thread(ranks.run_ranks, _RANKS, _load_on_rank, method, params)
            sent_nbytes = sum(map(int, re.findall(r" (\d+) ", log.read_text()[log_offset:])))
            ratio, mib = sent_nbytes / params["nbytes"], max(added) >> 20
            return f"fetched {ratio:.3f}x; a rank adds its tensors and {mib} MiB"

        return run

    return Case(method, "reference", prepare)


def _setup_ranks(fixtures: Fixtures) -> Params:
    paths = {"log": str(fixtures.nginx.access_log), "cache": str(fixtures.scratch("shared"))}
    return fixtures.files("1GB", "aiot") | paths | {"url": f"{fixtures.nginx.url}/1GB.aiot"}


SCENARIOS = [
    Scenario(
        "cache",
        "Load 1 GB from nginx through a warm cache",
        _setup_warm_cache,
        [
            Case("warm cache", "ours", _prepare_cached_load),
            Case("local file", "peer", loaders.aiotensor_load("", "aiot").prepare),
        ],
    ),
    Scenario(
        "ranks",
        "Four processes load 1 GB from nginx; bytes are counted at the server",
        _setup_ranks,
        list(map(_ranks_case, ("distributed.load", "row shards", "one cache"))),
        max_rounds=1,
    ),
]
