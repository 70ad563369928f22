"""Concurrent loads, saves, cancellations and faults over every driver, through one client.

    python -m harness.soak --operations 10000

The choice of operations is seeded; how they interleave is not.
"""

import argparse
import asyncio
import gc
import os
import random
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import aiotensor
from harness import memory, servers, stores
from harness.proxy import Link, Proxy

_WORKERS = 12
_VERSIONS = 6
_KEY = bytes(range(32))
_SECONDS_TO_A_HANG = 120
_EXPECTED = (aiotensor.TransportError, aiotensor.SourceChangedError)
_FILES = {"plain.aiot": {}, "sealed.aiot": {"key": _KEY}, "plain.safetensors": {}}


def _version(number: int) -> dict[str, torch.Tensor]:
    """All have one size, so that only the store's versions and the checksums tell them apart."""
    generator = torch.Generator().manual_seed(number)
    shapes = {"large": (600, 1024), "medium": (100, 700), "small": (3, 5)}
    state = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    return state | {"number": torch.tensor(number)}


def _usage() -> dict[str, int]:
    gc.collect()
    resident = memory.resident_nbytes()
    threads = sum(thread.name.startswith("aiotensor") for thread in threading.enumerate())
    return {"MiB": resident >> 20, "threads": threads, "descriptors": len(os.listdir("/dev/fd"))}


class Soak:
    def __init__(self, folder: Path, cleanup: ExitStack, seed: int) -> None:
        def scratch(name: str) -> Path:
            (folder / name).mkdir()
            return folder / name

        self.outcomes: Counter[str] = Counter()
        self._random, self._faults = random.Random(seed), random.Random(seed)
        self._versions = [_version(number) for number in range(_VERSIONS)]
        self._is_faulty = False
        nginx = cleanup.enter_context(servers.nginx(scratch("www"), scratch("nginx")))
        minio = cleanup.enter_context(stores.minio(scratch("minio")))
        redis = cleanup.enter_context(stores.redis_server(scratch("redis")))
        cluster = cleanup.enter_context(stores.redis_cluster(scratch("cluster")))
        ports = (int(nginx.url.rpartition(":")[2]), minio.port, redis.port)
        to_nginx, to_minio, to_redis = (cleanup.enter_context(Proxy(port)) for port in ports)
        for proxy in (to_nginx, to_minio, to_redis):
            proxy.on_request = proxy.on_reply = self._now_and_then_cut
        self._writable = [
            str(nginx.root),
            "memory://soak",
            f"local://{scratch('fsspec')}",
            f"s3://{stores.BUCKET}",
            f"redis://{to_redis.address}",
            cluster.url,
        ]
        self._served = scratch("www/fixed"), scratch("www/org"), f"http://{to_nginx.address}"
        self._readable = [*self._writable, f"{self._served[2]}/fixed", "hf://org/repo"]
        self.client = aiotensor.Client(
            max_inflight_bytes=16 << 20,
            cache_dir=folder / "cache",
            cache_bytes=8 << 20,
            storage_options={
                "s3://": {"endpoint_url": f"http://{to_minio.address}"},
                "redis://": {"grace": 0.5},
                "hf://": {"endpoint": self._served[2], "token": ""},
            },
        )

    def _now_and_then_cut(self, link: Link, data: bytes) -> bytes:
        return link.cut() if self._is_faulty and self._faults.random() < 0.005 else data

    async def seed(self) -> None:
        fixed, organization, _ = self._served
        (hub := organization / "repo/resolve/main").mkdir(parents=True)
        for folder in (*self._writable, fixed, hub):
            for name, options in _FILES.items():
                await aiotensor.save(
                    self._versions[0], f"{folder}/{name}", client=self.client, **options
                )
        self._is_faulty = True

    async def run(self, operations: int) -> None:
        async def work(waiting: Any) -> None:
            for _ in waiting:
                await self._one()

        waiting = iter(range(operations))
        await asyncio.gather(*(work(waiting) for _ in range(_WORKERS)))

    async def _one(self) -> None:
        choose = self._random.choice
        kind = choose(["load", "load", "load", "slice", "stream", "into", "save", "save", "create"])
        name = choose(list(_FILES)[: 2 if kind == "create" else 3])
        url = f"{choose(self._writable if kind in ('save', 'create') else self._readable)}/{name}"
        operation = getattr(self, f"_{kind}")(url, client=self.client, **_FILES[name])
        task = asyncio.create_task(operation)
        if self._random.random() < 0.2:
            asyncio.get_running_loop().call_later(self._random.random() * 0.1, task.cancel)
        await asyncio.wait([task], timeout=_SECONDS_TO_A_HANG)
        assert task.done(), f"{kind} of {url} hangs"
        if task.cancelled():
            self.outcomes["cancelled"] += 1
        elif isinstance(error := task.exception(), _EXPECTED):
            self.outcomes[type(error).__name__] += 1
        else:
            task.result()
            self.outcomes[kind] += 1

    def _check(self, state: dict[str, torch.Tensor], rows: slice = slice(None)) -> None:
        for name, tensor in self._versions[int(state["number"])].items():
            assert torch.equal(state[name], tensor[rows] if name == "large" else tensor), name

    async def _load(self, url: str, **options: Any) -> None:
        self._check(await aiotensor.load(url, verify=self._random.random() < 0.5, **options))

    async def _slice(self, url: str, **options: Any) -> None:
        rows = slice(self._random.randrange(600), None, self._random.randint(1, 3))
        self._check(await aiotensor.load(url, slices={"large": rows}, **options), rows)

    async def _stream(self, url: str, **options: Any) -> None:
        async with aiotensor.open(url, **options) as checkpoint:
            await anext(checkpoint.stream())  # and left
            self._check({name: tensor async for name, tensor in checkpoint.stream()})

    async def _into(self, url: str, **options: Any) -> None:
        module = torch.nn.Module()
        for name, tensor in self._versions[0].items():
            module.register_buffer(name, torch.empty_like(tensor))
        await aiotensor.load_into(module, url, atomic=self._random.random() < 0.5, **options)
        self._check(module.state_dict())

    async def _save(self, url: str, **options: Any) -> None:
        await aiotensor.save(self._random.choice(self._versions), url, durable=False, **options)

    async def _create(self, url: str, **options: Any) -> None:
        async with aiotensor.create(url, durable=False, **options) as writer:
            for name, tensor in self._random.choice(self._versions).items():
                await writer.write(name, tensor)


async def soak(operations: int, seed: int = 0) -> tuple[Counter[str], list[dict[str, int]]]:
    """The outcomes, and what the process used after each fifth of them."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        run, usages = Soak(Path(folder), cleanup, seed), []
        async with run.client:
            await run.seed()
            for _ in range(5):
                await run.run(operations // 5)
                usages.append(_usage())
        run.outcomes["retried requests"] = run.client.stats.retries
        return run.outcomes, usages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    servers.keep_clients_on_loopback()
    outcomes, usages = asyncio.run(soak(**vars(parser.parse_args())))
    print(dict(outcomes), *usages, sep="\n")
