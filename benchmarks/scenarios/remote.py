"""Loads from and saves to nginx, MinIO and Redis, which run on the same machine."""

import asyncio
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import loaders, peers, savers
from benchmarks.fixtures import Fixtures, write_tensorizer
from benchmarks.loaders import import_aiotensor
from benchmarks.scenario import Case, Params, Scenario, TimedCall
from harness.stores import BUCKET, Service

_AIOTENSOR = loaders.aiotensor_load("aiotensor", "aiot")
_ADAPTER_COUNT = 200


def _setup_nginx(fixtures: Fixtures, url: str, model: str = "1GB") -> Params:
    files = fixtures.files(model, "aiot", "tensors", "safetensors")
    return files | {"stem": f"{url}/{model}", "drivers": ["http"]}


def _setup_https(fixtures: Fixtures) -> Params:
    ca_file = str(fixtures.nginx.ca_file)
    return _setup_nginx(fixtures, fixtures.nginx.https_url) | {
        "storage_options": {"ca_file": ca_file}
    }


def _minio_params(minio: Service) -> Params:
    """Return the params that point S3 clients at a MinIO server."""
    params: Params = {"environment": {"AWS_ENDPOINT_URL": minio.url}, "drivers": ["s3"]}
    if minio.ca_file:
        params["environment"]["AWS_CA_BUNDLE"] = str(minio.ca_file)
        params["storage_options"] = {"ca_file": str(minio.ca_file)}
    return params


def setup_minio(fixtures: Fixtures, model: str = "1GB", *, secure: bool = False) -> Params:
    """Upload the model to MinIO in each format. The probe reads it through a presigned URL."""
    minio, folder = (fixtures.minio_tls, "minio-tls") if secure else (fixtures.minio, "minio")
    files, s3 = fixtures.files(model, "aiot", "tensors", "safetensors"), minio.client
    for path in map(Path, files["cached_paths"]):
        with path.open("rb") as file:
            s3.put_object(Bucket=BUCKET, Key=path.name, Body=file)
    os.sync()
    # MinIO's own files are the ones that must be in the page cache.
    part_files = [
        str(part) for part in fixtures.folder.glob(f"{folder}/data/{BUCKET}/{model}.*/*/part.*")
    ]
    signed_url = s3.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": f"{model}.aiot"})
    locations = {
        "stem": f"s3://{BUCKET}/{model}",
        "probe_url": signed_url,
        "cached_paths": part_files,
    }
    return files | _minio_params(minio) | locations


def _setup_redis(fixtures: Fixtures, model: str = "1GB") -> Params:
    from tensorizer import TensorDeserializer

    import aiotensor

    files = fixtures.files(model, "aiot", "tensors")
    aiotensor.sync.convert(f"{files['stem']}.aiot", f"{fixtures.redis.url}/{model}.aiot")
    with TensorDeserializer(f"{files['stem']}.tensors", lazy_load=True, device="cpu") as source:
        source.to_redis(fixtures.redis.client, f"{model}.tensors")
    return files | {
        "stem": f"{fixtures.redis.url}/{model}",
        "drivers": ["redis"],
        "cached_paths": [],
    }


def _stream_options(params: Params) -> dict[str, Any]:
    """Return the certificates and the S3 settings to pass to tensorizer's `open_stream`."""
    from tensorizer.stream_io import CAInfo

    options: dict[str, Any] = {}
    if ca_file := params.get("storage_options", {}).get("ca_file"):
        options["certificate_handling"] = CAInfo(cacert=ca_file)
    if "s3" in params["drivers"]:
        options |= {
            "s3_endpoint": os.environ["AWS_ENDPOINT_URL"],
            "s3_access_key_id": os.environ["AWS_ACCESS_KEY_ID"],
            "s3_secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"],
            "s3_signature_version": "s3v4",
            "force_http": not ca_file,
        }
    return options


def _prepare_tensorizer_upload(params: Params) -> TimedCall:
    """Time tensorizer's save to S3, which writes a temporary file and then uploads it."""
    from tensorizer.stream_io import open_stream

    state, options = savers.create_state(params), _stream_options(params)
    url = f"{params['output']}.tensors"
    return lambda: write_tensorizer(state, open_stream(url, "wb", **options))


def _tensorizer_from_stream(readers: int) -> Case:
    """Return a tensorizer case for HTTPS or S3.

    It opens the stream itself, because `open_stream` takes the certificates and the S3 endpoint.
    """

    def prepare(params: Params) -> TimedCall:
        from tensorizer import TensorDeserializer, stream_io

        options = _stream_options(params)
        open_stream = partial(stream_io.open_stream, f"{params['stem']}.tensors", **options)
        return lambda: dict(TensorDeserializer(open_stream(), device="cpu", num_readers=readers))

    return Case(f"tensorizer, {readers} readers", "peer", prepare, "tensors")


def _concurrent_adapter_loads(name: str, store: str) -> Case:
    """Return a case that loads the adapter at `params[store]` many times at once."""

    def prepare(params: Params) -> TimedCall:
        aiotensor, url = import_aiotensor(params), f"{params[store]}.aiot"

        async def load_all() -> list[Any]:
            async with aiotensor.Client() as client:
                loads = (aiotensor.load(url, client=client) for _ in range(_ADAPTER_COUNT))
                return await asyncio.gather(*loads)

        return load_all

    return Case(name, "ours", prepare)


def _setup_adapters(fixtures: Fixtures) -> Params:
    stems = {
        "redis": _setup_redis(fixtures, "adapter")["stem"],
        "http": f"{fixtures.nginx.url}/adapter",
    }
    params = setup_minio(fixtures, "adapter")
    drivers = ["http", "s3", "redis"]
    return params | stems | {"s3": params["stem"], "drivers": drivers, "nbytes": 1 << 30}


def _prepare_small_beside_large(params: Params) -> TimedCall:
    """Time a small load that starts while the same client is busy with a large one."""
    aiotensor = import_aiotensor(params)

    async def load_small() -> float:
        large_started = asyncio.Event()

        def on_progress(done: int, total: int) -> None:
            if done:
                large_started.set()

        async with aiotensor.Client() as client:
            url = f"{params['stem']}.aiot"
            large = asyncio.create_task(aiotensor.load(url, client=client, progress=on_progress))
            await large_started.wait()
            start = time.perf_counter()
            await aiotensor.load(f"{params['small']}.aiot", client=client)
            seconds = time.perf_counter() - start
            await large
        return seconds

    return load_small


def _setup_small_and_large(fixtures: Fixtures) -> Params:
    small = _setup_nginx(fixtures, fixtures.nginx.url, "adapter")["stem"]
    return _setup_nginx(fixtures, fixtures.nginx.url) | {"small": small}


_S3_CASES = [
    _AIOTENSOR,
    *map(_tensorizer_from_stream, (2, 4)),
    loaders.RUNAI,
    peers.obstore(8),
    loaders.http_probe(4),
]
# Where each connection is slow, the peers get more of them.
_SLOW_LINK_CASES = [
    _AIOTENSOR,
    *map(loaders.tensorizer, (8, 32)),
    peers.obstore(32),
    loaders.http_probe(32),
]

SCENARIOS = [
    Scenario(
        "http",
        "Load 1 GB from nginx",
        lambda fixtures: _setup_nginx(fixtures, fixtures.nginx.url),
        [_AIOTENSOR, *map(loaders.tensorizer, (2, 4)), peers.obstore(8), loaders.http_probe(4)],
    ),
    Scenario(
        "capped",
        "Load 1 GB from nginx at 50 MB/s a connection",
        lambda fixtures: _setup_nginx(fixtures, fixtures.nginx.capped_url),
        _SLOW_LINK_CASES,
    ),
    Scenario(
        "uneven",
        "Load 1 GB from nginx with `limit_rate 50m`",
        lambda fixtures: _setup_nginx(fixtures, fixtures.nginx.uneven_url),
        _SLOW_LINK_CASES,
    ),
    Scenario(
        "latency",
        "Load 1 GB from nginx with 30 ms added to each round trip",
        lambda fixtures: _setup_nginx(fixtures, fixtures.distant_nginx_url),
        [
            _AIOTENSOR,
            *map(loaders.tensorizer, (4, 8)),
            *map(peers.obstore, (8, 32)),
            loaders.http_probe(32),
        ],
    ),
    Scenario(
        "https",
        "Load 1 GB from nginx over TLS",
        _setup_https,
        [
            _AIOTENSOR,
            *map(_tensorizer_from_stream, (2, 4)),
            peers.obstore(8),
            loaders.http_probe(4),
        ],
    ),
    Scenario("s3", "Load 1 GB from MinIO", setup_minio, _S3_CASES),
    Scenario(
        "s3-tls", "Load 1 GB from MinIO over TLS", partial(setup_minio, secure=True), _S3_CASES
    ),
    Scenario("redis", "Load 1 GB from Redis", _setup_redis, [_AIOTENSOR, loaders.tensorizer(1)]),
    Scenario(
        "adapters",
        "200 loads of 8 MB at once through one client: 1,600 MiB of tensors",
        _setup_adapters,
        [
            _concurrent_adapter_loads("nginx", "http"),
            _concurrent_adapter_loads("MinIO", "s3"),
            _concurrent_adapter_loads("Redis", "redis"),
        ],
        max_rounds=1,
    ),
    Scenario(
        "fairness",
        "Load 8 MB from nginx while the same client loads 1 GB",
        _setup_small_and_large,
        [Case("the small load", "ours", _prepare_small_beside_large)],
        max_rounds=3,
    ),
    Scenario(
        "save-s3",
        "Save 4 GB to MinIO",
        lambda fixtures: (
            fixtures.save_params("4GB")
            | _minio_params(fixtures.minio)
            | {"output": f"s3://{BUCKET}/output"}
        ),
        [savers.aiotensor_save("aiotensor", "aiot")],
        max_rounds=1,
    ),
    Scenario(
        "save-s3-tls",
        "Save 1 GB to MinIO over TLS",
        lambda fixtures: (
            fixtures.save_params("1GB")
            | _minio_params(fixtures.minio_tls)
            | {"output": f"s3://{BUCKET}/output"}
        ),
        [
            savers.aiotensor_save("aiotensor", "aiot"),
            Case("tensorizer", "peer", _prepare_tensorizer_upload),
        ],
    ),
    Scenario(
        "save-redis",
        "Save 4 GB to Redis",
        lambda fixtures: (
            fixtures.save_params("4GB")
            | {"output": f"{fixtures.redis.url}/output", "storage_options": {"grace": 0}}
            | {"drivers": ["redis"]}
        ),
        [savers.aiotensor_save("aiotensor", "aiot")],
        max_rounds=1,
    ),
]
