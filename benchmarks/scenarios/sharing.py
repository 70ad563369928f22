"""Ranks and processes that share a download, and the cache that they leave warm."""

import asyncio
import re
from pathlib import Path
from typing import Any

import torch

import aiotensor
from benchmarks import loaders
from benchmarks.loaders import Job, import_ours
from benchmarks.scenario import Contender, Params, Scenario
from benchmarks.workshop import Workshop
from harness import memory, models, ranks

_RANKS = 4


def _warm(shop: Workshop) -> Params:
    url, cache = f"{shop.nginx.url}/1GB.aiot", shop.scratch("cache")
    files = shop.files("1GB", "aiot")
    with aiotensor.sync.Client(cache_dir=cache) as client:
        aiotensor.sync.verify(url, client=client)
    warm = [*files["warm"], *map(str, cache.glob("*.cache"))]
    return files | {
        "url": url,
        "cache": str(cache),
        "warm": warm,
        "drivers": ["file.driver", "http.driver"],
    }


def _from_the_cache(params: Params) -> Job:
    import_ours(params)

    async def load() -> Any:
        async with aiotensor.Client(cache_dir=params["cache"]) as client:
            return await aiotensor.load(params["url"], client=client)

    return load


def _one_rank(rank: int, how: str, params: Params) -> int:
    """Gives the memory that it added beyond its tensors."""
    url, start = params["url"], memory.reset_peak()
    if how == "distributed.load":
        state = aiotensor.sync.distributed.load(url)
    elif how == "row shards":
        state = _row_shards(url)
    else:
        with aiotensor.sync.Client(cache_dir=params["cache"]) as client:
            state = aiotensor.sync.load(url, client=client)
    added = memory.peak_nbytes() - start - sum(tensor.nbytes for tensor in state.values())
    assert how == "row shards" or models.fingerprint(state) == params["fingerprint"]
    return added


def _row_shards(url: str) -> dict[str, torch.Tensor]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with aiotensor.sync.open(url) as checkpoint:
        infos = checkpoint.tensors.items()
    empty = {name: torch.empty(i.shape, dtype=torch.bfloat16, device="meta") for name, i in infos}
    module = fully_shard(models.as_module(empty), mesh=init_device_mesh("cpu", (_RANKS,)))
    aiotensor.sync.load_into(module, url)
    return {name: tensor.to_local() for name, tensor in module.state_dict().items()}


def _shared(how: str) -> Contender:
    def prepare(params: Params) -> Job:
        async def run() -> str:
            log = Path(params["log"])
            before = log.stat().st_size
            added = await asyncio.to_thread(ranks.run_ranks, _RANKS, _one_rank, how, params)
            sent = sum(map(int, re.findall(r" (\d+) ", log.read_text()[before:])))
            ratio, mib = sent / params["nbytes"], max(added) >> 20
            return f"fetched {ratio:.3f}x; a rank adds its tensors and {mib} MiB"

        return run

    return Contender(how, "reference", prepare)


def _served(shop: Workshop) -> Params:
    places = {"log": str(shop.nginx.access_log), "cache": str(shop.scratch("shared"))}
    return shop.files("1GB", "aiot") | places | {"url": f"{shop.nginx.url}/1GB.aiot"}


SCENARIOS = [
    Scenario(
        "cache",
        "Load 1 GB from nginx through a warm cache",
        _warm,
        [
            Contender("warm cache", "ours", _from_the_cache),
            Contender("local file", "peer", loaders.ours("", "aiot").prepare),
        ],
    ),
    Scenario(
        "ranks",
        "Four processes load 1 GB from nginx; bytes are counted at the server",
        _served,
        list(map(_shared, ("distributed.load", "row shards", "one cache"))),
        most_rounds=1,
    ),
]
