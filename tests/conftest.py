"""Settings and fixtures for all tests. Importing this file keeps AWS clients on loopback."""

import asyncio
import gc
import os
import secrets
import threading
from pathlib import Path

import pytest
import torch
import uvloop
from hypothesis import HealthCheck, settings

from aiotensor.drivers import memory
from aiotensor.format import checksums
from harness import servers, stores
from tests.support.memory_store import MemoryStore
from tests.support.web import Web

servers.keep_clients_on_loopback()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run the async tests on uvloop")


def pytest_asyncio_loop_factories(config):
    if config.getoption("uvloop"):
        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    # Tests that call gc.collect() would otherwise scan all of torch's objects each time.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_thread_survives():
    """Fail any test that leaves one of aiotensor's threads running."""
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith("aiotensor")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.aiot"


@pytest.fixture
def small_chunks(monkeypatch):
    """Save files with 64-byte chunks, so that even small tensors span several chunks."""
    monkeypatch.setattr(checksums, "CHUNK_NBYTES", 64)


@pytest.fixture
def store():
    """A `MemoryStore` that serves `test://` URLs."""
    return MemoryStore.register()


@pytest.fixture
def web():
    """A running HTTP server whose replies the test controls."""
    with Web() as server:
        yield server


@pytest.fixture(params=["in place", "aiohttp"])
def http_options(request):
    """Storage options that run a test twice: with in-place HTTP reads, and through aiohttp."""
    return {"in_place": request.param == "in place"}


def start_or_skip(server):
    """Start a server and yield it. If it is not installed, skip the test, or fail it in CI."""
    try:
        with server as started:
            yield started
    except servers.MissingServerError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    mktemp = tmp_path_factory.mktemp
    yield from start_or_skip(servers.nginx(mktemp("www"), mktemp("nginx")))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    yield from start_or_skip(stores.minio(tmp_path_factory.mktemp("minio")))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    yield from start_or_skip(stores.redis_server(tmp_path_factory.mktemp("redis")))


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    yield from start_or_skip(stores.redis_cluster(tmp_path_factory.mktemp("cluster")))


@pytest.fixture
def name():
    """A unique object name, because tests share their servers."""
    return f"model-{secrets.token_hex(6)}"


@pytest.fixture(params=["file", "memory", "s3", "redis", "cluster"])
def folder(request, tmp_path, name, monkeypatch):
    """The URL of an empty folder. The test runs once for each kind of writable store."""
    match request.param:
        case "file":
            return str(tmp_path)
        case "memory":
            monkeypatch.setattr(memory, "objects", {})
            return f"memory://{name}"
        case "s3":
            monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("minio").url)
            return f"s3://{stores.BUCKET}/{name}"
    server = request.getfixturevalue(
        "redis_server" if request.param == "redis" else "redis_cluster"
    )
    return f"{server.url}/{name}"


@pytest.fixture(scope="session")
def corpus():
    """Sample files written by other projects, kept outside the repository."""
    folder = os.environ.get("AIOTENSOR_CORPUS")
    if not folder:
        pytest.skip("AIOTENSOR_CORPUS is not set")
    return Path(folder)
