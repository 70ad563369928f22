"""A soak test: concurrent loads, saves, cancellations and faults on every driver and one client.

    python -m harness.soak --operations 10000

The random choices are seeded, but the way in which operations interleave is not.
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
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import aiotensor
from harness import memory, servers, stores
from harness.proxy import Link, Proxy

_CONCURRENT_OPERATIONS = 12
_VERSION_COUNT = 6
_KEY = bytes(range(32))
_HANG_TIMEOUT_SECONDS = 120
# A cut connection can use up the retries, and a save can replace an object during a load.
_EXPECTED_ERRORS = (aiotensor.TransportError, aiotensor.SourceChangedError)
_SIGNER = Ed25519PrivateKey.from_private_bytes(_KEY)
_OPTIONS_BY_FILE: dict[str, dict[str, Any]] = {
    "plaintext.aiot": {},
    "encrypted.aiot": {"key": _KEY},
    "plaintext.safetensors": {},
    "sharded.aiot": {},
    "sharded.safetensors": {},
    "compressed.aiot": {},
    "delta.aiot": {"key": _KEY, "trust": _SIGNER.public_key()},
}
_BASE_NAME = "base.aiot"  # it is saved once, so that every delta keeps its base
_SHARDED = {"max_shard_bytes": 1 << 20, "prune": True}


def _model_version(number: int) -> dict[str, torch.Tensor]:
    """Return one version of the model. Its tensor "number" says which version it is.

    All versions have the same size, so that only the store's object versions and the checksums can
    reveal that an object was replaced during a load.
    """
    generator = torch.Generator().manual_seed(number)
    shapes = {"large": (600, 1024), "medium": (100, 700), "small": (3, 5)}
    state = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    # These two make a delta with changed values, and with unchanged chunks.
    state["trained"], state["frozen"] = torch.arange(70_000.0), torch.arange(1000.0)
    state["trained"][number::50] += 1
    return state | {"number": torch.tensor(number)}


def _for_saving(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that save `url`, given those that load it."""
    folder, _, name = url.rpartition("/")
    if name == "delta.aiot":
        base = f"{folder}/{_BASE_NAME}"
        return {"client": options["client"], "key": _KEY, "base": base, "sign": _SIGNER}
    if name == "compressed.aiot":
        return options | {"compress": True}
    return options | _SHARDED if name.startswith("sharded.") else options


def _resource_usage() -> dict[str, int]:
    gc.collect()
    resident = memory.resident_nbytes()
    threads = sum(thread.name.startswith("aiotensor") for thread in threading.enumerate())
    return {"MiB": resident >> 20, "threads": threads, "descriptors": len(os.listdir("/dev/fd"))}


class SoakTest:
    """The servers, proxies and client of one soak test. Closing `cleanup` stops the servers.

    `outcomes` counts the operations that succeeded by kind, and the others by how they ended.
    """

    def __init__(self, folder: Path, cleanup: ExitStack, seed: int) -> None:
        def scratch(name: str) -> Path:
            (folder / name).mkdir()
            return folder / name

        self.outcomes: Counter[str] = Counter()
        self._random, self._fault_random = random.Random(seed), random.Random(seed)
        self._versions = [_model_version(number) for number in range(_VERSION_COUNT)]
        self._faults_enabled = False
        nginx = cleanup.enter_context(servers.nginx(scratch("www"), scratch("nginx")))
        minio = cleanup.enter_context(stores.minio(scratch("minio")))
        redis = cleanup.enter_context(stores.redis_server(scratch("redis")))
        cluster = cleanup.enter_context(stores.redis_cluster(scratch("cluster")))
        ports = (int(nginx.url.rpartition(":")[2]), minio.port, redis.port)
        to_nginx, to_minio, to_redis = (cleanup.enter_context(Proxy(port)) for port in ports)
        for proxy in (to_nginx, to_minio, to_redis):
            proxy.on_request = proxy.on_reply = self._cut_at_random
        self._writable = [
            str(nginx.root),
            "memory://soak",
            f"local://{scratch('fsspec')}",
            f"s3://{stores.BUCKET}",
            f"redis://{to_redis.address}",
            cluster.url,
        ]
        # nginx serves two read-only folders: one by its HTTP URL, and one as a model hub.
        self._http_folder = scratch("www/fixed")
        self._hub_folder = scratch("www/org") / "repo/resolve/main"
        nginx_url = f"http://{to_nginx.address}"
        self._readable = [*self._writable, f"{nginx_url}/fixed", "hf://org/repo"]
        self.client = aiotensor.Client(
            max_inflight_bytes=16 << 20,
            cache_dir=folder / "cache",
            cache_bytes=8 << 20,
            storage_options={
                "s3://": {"endpoint_url": f"http://{to_minio.address}"},
                "redis://": {"grace": 0.5},
                "hf://": {"endpoint": nginx_url, "token": ""},
            },
        )

    def _cut_at_random(self, link: Link, data: bytes) -> bytes:
        return link.cut() if self._faults_enabled and self._fault_random.random() < 0.005 else data

    async def populate(self) -> None:
        """Save the first version of each file in every store, and then turn the faults on."""
        self._hub_folder.mkdir(parents=True)
        for folder in (*self._writable, self._http_folder, self._hub_folder):
            base = {_BASE_NAME: {"key": _KEY, "compress": True}}
            for name, options in (base | _OPTIONS_BY_FILE).items():
                url = f"{folder}/{name}"
                options = _for_saving(url, options | {"client": self.client})
                await aiotensor.save(self._versions[0], url, **options)
        self._faults_enabled = True

    async def run(self, operations: int) -> None:
        async def work(remaining: Any) -> None:
            for _ in remaining:
                await self._run_random_operation()

        remaining = iter(range(operations))
        await asyncio.gather(*(work(remaining) for _ in range(_CONCURRENT_OPERATIONS)))

    async def check_pruning(self) -> None:
        """Check that every sharded checkpoint loads, and that one more save clears the rest."""
        self._faults_enabled = False
        for name in ("sharded.aiot", "sharded.safetensors"):
            for folder in self._writable:
                await self._load(f"{folder}/{name}", client=self.client)
                await self._save(f"{folder}/{name}", client=self.client)
        names = os.listdir(self._writable[0])
        assert not [name for name in names if name.startswith(".aiotensor-")], names
        assert sum("-of-" in name for name in names) == 4, names

    async def _run_random_operation(self) -> None:
        """Run one operation, cancel it one time in five, and count how it ended."""
        choose = self._random.choice
        kind = choose(["load", "load", "load", "slice", "stream", "into", "save", "save", "create"])
        names = list(_OPTIONS_BY_FILE)
        if kind == "create":
            names = ["plaintext.aiot", "encrypted.aiot", "compressed.aiot"]
        name = choose(names)
        folder = choose(self._writable if kind in ("save", "create") else self._readable)
        url = f"{folder}/{name}"
        operation = getattr(self, f"_{kind}")(url, client=self.client, **_OPTIONS_BY_FILE[name])
        task = asyncio.create_task(operation)
        if self._random.random() < 0.2:
            asyncio.get_running_loop().call_later(self._random.random() * 0.1, task.cancel)
        await asyncio.wait([task], timeout=_HANG_TIMEOUT_SECONDS)
        assert task.done(), f"{kind} of {url} hangs"
        if task.cancelled():
            self.outcomes["cancelled"] += 1
        elif isinstance(error := task.exception(), _EXPECTED_ERRORS):
            self.outcomes[type(error).__name__] += 1
        else:
            task.result()
            self.outcomes[kind] += 1

    def _check(self, state: dict[str, torch.Tensor], rows: slice = slice(None)) -> None:
        """Assert that `state` is exactly one saved version, with "large" sliced to `rows`."""
        for name, tensor in self._versions[int(state["number"])].items():
            assert torch.equal(state[name], tensor[rows] if name == "large" else tensor), name

    async def _load(self, url: str, **options: Any) -> None:
        verify = "trust" in options or self._random.random() < 0.5
        self._check(await aiotensor.load(url, verify=verify, **options))

    async def _slice(self, url: str, **options: Any) -> None:
        rows = slice(self._random.randrange(600), None, self._random.randint(1, 3))
        self._check(await aiotensor.load(url, slices={"large": rows}, **options), rows)

    async def _stream(self, url: str, **options: Any) -> None:
        async with aiotensor.open(url, **options) as checkpoint:
            await anext(checkpoint.stream())  # abandon a stream after its first tensor
            self._check({name: tensor async for name, tensor in checkpoint.stream()})

    async def _into(self, url: str, **options: Any) -> None:
        module = torch.nn.Module()
        for name, tensor in self._random.choice(self._versions[:2]).items():  # the base, or not
            module.register_buffer(name, tensor.clone())
        atomic, patch = self._random.choices([False, True], k=2)
        await aiotensor.load_into(module, url, atomic=atomic, patch=patch, **options)
        self._check(module.state_dict())

    async def _save(self, url: str, **options: Any) -> None:
        state = self._random.choice(self._versions)
        await aiotensor.save(state, url, durable=False, **_for_saving(url, options))

    async def _create(self, url: str, **options: Any) -> None:
        async with aiotensor.create(url, durable=False, **_for_saving(url, options)) as writer:
            for name, tensor in self._random.choice(self._versions).items():
                await writer.write(name, tensor)


async def soak(operations: int, seed: int = 0) -> tuple[Counter[str], list[dict[str, int]]]:
    """Run a soak test. Returns the outcome counts, and the resource usage after each fifth."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        run, usages = SoakTest(Path(folder), cleanup, seed), []
        async with run.client:
            await run.populate()
            for _ in range(5):
                await run.run(operations // 5)
                usages.append(_resource_usage())
            await run.check_pruning()
        run.outcomes["retried requests"] = run.client.stats.retries
        return run.outcomes, usages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    servers.keep_clients_on_loopback()
    outcomes, usages = asyncio.run(soak(**vars(parser.parse_args())))
    print(dict(outcomes), *usages, sep="\n")
