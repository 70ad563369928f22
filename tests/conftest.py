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
    gc.freeze()  # so that tests which collect garbage do not wade through torch's objects


@pytest.fixture(autouse=True)
def no_thread_survives():
    yield
    assert not [t.name for t in threading.enumerate() if t.name.startswith("aiotensor")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.aiot"


@pytest.fixture
def small_chunks(monkeypatch):
    """Files that are saved get 64-byte chunks, so that small tensors have several."""
    monkeypatch.setattr(checksums, "CHUNK_NBYTES", 64)


@pytest.fixture
def store():
    return MemoryStore.register()


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture(params=["in place", "aiohttp"])
def http_options(request):
    """Every HTTP test runs over both ways of sending a request."""
    return {"in_place": request.param == "in place"}


def start_or_skip(server):
    try:
        with server as started:
            yield started
    except servers.MissingServerError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    make = tmp_path_factory.mktemp
    yield from start_or_skip(servers.nginx(make("www"), make("nginx")))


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
    """For an object on a server that the tests share."""
    return f"model-{secrets.token_hex(6)}"


@pytest.fixture(params=["file", "memory", "s3", "redis", "cluster"])
def folder(request, tmp_path, name, monkeypatch):
    """The URL of an empty folder, on each store that can be written."""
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
