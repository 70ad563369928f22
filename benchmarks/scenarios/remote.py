"""nginx, MinIO and Redis, on the same machine."""

import asyncio
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import loaders, savers
from benchmarks.loaders import Job, import_ours
from benchmarks.scenario import Contender, Params, Scenario
from benchmarks.workshop import Workshop
from harness.stores import BUCKET

_OURS = loaders.ours("aiotensor", "aiot")
_ADAPTERS = 200


def _on_nginx(shop: Workshop, url: str, model: str = "1GB") -> Params:
    files = shop.files(model, "aiot", "tensors")
    return files | {"stem": f"{url}/{model}", "drivers": ["http.driver"]}


def _over_tls(shop: Workshop) -> Params:
    ca_file = str(shop.nginx.ca_file)
    return _on_nginx(shop, shop.nginx.https_url) | {"storage_options": {"ca_file": ca_file}}


def _at_minio(shop: Workshop) -> Params:
    return {"environment": {"AWS_ENDPOINT_URL": shop.minio.url}, "drivers": ["s3.driver"]}


def _on_minio(shop: Workshop, model: str = "1GB") -> Params:
    files, s3 = shop.files(model, "aiot", "tensors", "safetensors"), shop.minio.client
    for path in map(Path, files["warm"]):
        with path.open("rb") as file:
            s3.put_object(Bucket=BUCKET, Key=path.name, Body=file)
    os.sync()
    stored = [str(p) for p in shop.folder.glob(f"minio/data/{BUCKET}/{model}.*/*/part.*")]
    signed = s3.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": f"{model}.aiot"})
    places = {"stem": f"s3://{BUCKET}/{model}", "probe_url": signed, "warm": stored}
    return files | _at_minio(shop) | places


def _on_redis(shop: Workshop, model: str = "1GB") -> Params:
    from tensorizer import TensorDeserializer

    import aiotensor

    files = shop.files(model, "aiot", "tensors")
    aiotensor.sync.convert(f"{files['stem']}.aiot", f"{shop.redis.url}/{model}.aiot")
    with TensorDeserializer(f"{files['stem']}.tensors", lazy_load=True, device="cpu") as source:
        source.to_redis(shop.redis.client, f"{model}.tensors")
    return files | {"stem": f"{shop.redis.url}/{model}", "drivers": ["redis.driver"], "warm": []}


def _tensorizer(readers: int) -> Contender:
    """Through its own streams, which take the endpoint and the certificates."""

    def prepare(params: Params) -> Job:
        from tensorizer import TensorDeserializer, stream_io

        if "storage_options" in params:
            trusted = stream_io.CAInfo(cacert=params["storage_options"]["ca_file"])
            options: dict[str, Any] = {"certificate_handling": trusted}
        else:
            options = {
                "s3_endpoint": os.environ["AWS_ENDPOINT_URL"],
                "s3_access_key_id": os.environ["AWS_ACCESS_KEY_ID"],
                "s3_secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"],
                "s3_signature_version": "s3v4",
                "force_http": True,
            }
        opener = partial(stream_io.open_stream, f"{params['stem']}.tensors", **options)
        return lambda: dict(TensorDeserializer(opener(), device="cpu", num_readers=readers))

    return Contender(f"tensorizer, {readers} readers", "peer", prepare)


def _many(name: str, store: str) -> Contender:
    def prepare(params: Params) -> Job:
        aiotensor, url = import_ours(params), f"{params[store]}.aiot"

        async def load_all() -> list[Any]:
            async with aiotensor.Client() as client:
                loads = (aiotensor.load(url, client=client) for _ in range(_ADAPTERS))
                return await asyncio.gather(*loads)

        return load_all

    return Contender(name, "ours", prepare)


def _adapters(shop: Workshop) -> Params:
    stems = {"redis": _on_redis(shop, "adapter")["stem"], "http": f"{shop.nginx.url}/adapter"}
    params = _on_minio(shop, "adapter")
    drivers = ["http.driver", "s3.driver", "redis.driver"]
    return params | stems | {"s3": params["stem"], "drivers": drivers, "nbytes": 1 << 30}


def _beside_a_large_load(params: Params) -> Job:
    aiotensor = import_ours(params)

    async def load_small() -> float:
        busy = asyncio.Event()
        async with aiotensor.Client() as client:
            loading = aiotensor.load(
                f"{params['stem']}.aiot",
                client=client,
                progress=lambda done, _: done and busy.set(),
            )
            large = asyncio.create_task(loading)
            await busy.wait()
            start = time.perf_counter()
            await aiotensor.load(f"{params['small']}.aiot", client=client)
            seconds = time.perf_counter() - start
            await large
        return seconds

    return load_small


def _small_and_large(shop: Workshop) -> Params:
    small = _on_nginx(shop, shop.nginx.url, "adapter")["stem"]
    return _on_nginx(shop, shop.nginx.url) | {"small": small}


SCENARIOS = [
    Scenario(
        "http",
        "Load 1 GB from nginx",
        lambda shop: _on_nginx(shop, shop.nginx.url),
        [_OURS, *map(loaders.tensorizer, (2, 4)), loaders.http_probe(4)],
    ),
    Scenario(
        "capped",
        "Load 1 GB from nginx at 50 MB/s a connection",
        lambda shop: _on_nginx(shop, shop.nginx.capped_url),
        [_OURS, *map(loaders.tensorizer, (8, 32)), loaders.http_probe(32)],
    ),
    Scenario(
        "https",
        "Load 1 GB from nginx over TLS",
        _over_tls,
        [_OURS, *map(_tensorizer, (2, 4)), loaders.http_probe(4)],
    ),
    Scenario(
        "s3",
        "Load 1 GB from MinIO",
        _on_minio,
        [_OURS, *map(_tensorizer, (2, 4)), loaders.RUNAI, loaders.http_probe(4)],
    ),
    Scenario("redis", "Load 1 GB from Redis", _on_redis, [_OURS, loaders.tensorizer(1)]),
    Scenario(
        "adapters",
        "200 loads of 8 MB at once through one client: 1,600 MiB of tensors",
        _adapters,
        [_many("nginx", "http"), _many("MinIO", "s3"), _many("Redis", "redis")],
        most_rounds=1,
    ),
    Scenario(
        "fairness",
        "Load 8 MB from nginx while the same client loads 1 GB",
        _small_and_large,
        [Contender("the small load", "ours", _beside_a_large_load)],
        most_rounds=3,
    ),
    Scenario(
        "save-s3",
        "Save 4 GB to MinIO",
        lambda shop: shop.saving("4GB") | _at_minio(shop) | {"output": f"s3://{BUCKET}/output"},
        [savers.ours("aiotensor", "aiot")],
        most_rounds=1,
    ),
    Scenario(
        "save-redis",
        "Save 4 GB to Redis",
        lambda shop: (
            shop.saving("4GB")
            | {"output": f"{shop.redis.url}/output", "storage_options": {"grace": 0}}
            | {"drivers": ["redis.driver"]}
        ),
        [savers.ours("aiotensor", "aiot")],
        most_rounds=1,
    ),
]
