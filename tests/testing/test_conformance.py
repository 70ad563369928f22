"""Every built-in driver and the example driver pass the suite, and broken drivers fail it."""

import asyncio
import json
import os
import secrets
import sqlite3
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import pytest

from aiotensor.drivers import memory
from aiotensor.drivers.file.driver import FileDriver
from aiotensor.drivers.fsspec_bridge import FsspecDriver
from aiotensor.drivers.http.driver import HttpDriver
from aiotensor.drivers.hub import HubDriver
from aiotensor.drivers.redis.driver import RedisDriver
from aiotensor.drivers.s3.driver import S3Driver
from aiotensor.testing import DriverConformance
from examples.sqlite_driver import SqliteDriver
from harness.stores import BUCKET
from tests.support.hub import Hub
from tests.support.stores import open_uploads


class TestFile(DriverConformance):
    make_driver = FileDriver

    @pytest.fixture(autouse=True)
    def _set_up(self, tmp_path):
        self.root = tmp_path

    def url(self, name):
        return str(self.root / name)

    def _path(self, url):
        return self.root / url.rpartition("/")[2]

    def seed(self, url, data):
        (self.root / "seed").write_bytes(data)
        # nginx derives its ETag from the modification time, so each seed needs a different time.
        os.utime(self.root / "seed", (0, secrets.randbelow(1 << 30)))
        (self.root / "seed").replace(self._path(url))

    def stored(self, url):
        return self._path(url).read_bytes() if self._path(url).exists() else None

    def leftovers(self, url):
        return list(self.root.glob("*aiotensor-*"))


class TestFsspec(TestFile):
    make_driver = FsspecDriver

    def url(self, name):
        return f"local://{self.root}/{name}"


class TestHttp(TestFile):
    @pytest.fixture(autouse=True)
    def _set_up(self, nginx, http_options):
        self.root = nginx.root
        self.url = lambda name: f"{nginx.url}/{name}"
        self.make_driver = lambda: HttpDriver(**http_options)


class TestHub(DriverConformance):
    @pytest.fixture(autouse=True)
    def _set_up(self):
        with Hub() as hub:
            self.make_driver = lambda: HubDriver(endpoint=hub.url, token="")
            self.seed = lambda url, data: hub.commit({url.rpartition("/")[2]: data})
            yield

    def url(self, name):
        return f"hf://org/repo/{name}"


class TestMemory(DriverConformance):
    make_driver = memory.MemoryDriver

    @pytest.fixture(autouse=True)
    def _set_up(self, monkeypatch):
        monkeypatch.setattr(memory, "objects", {})

    def url(self, name):
        return f"memory://{name}"

    def seed(self, url, data):
        memory.objects[url] = memory.MemorySource(data)

    def stored(self, url):
        return bytes(memory.objects[url].data) if url in memory.objects else None


class TestS3(DriverConformance):
    @pytest.fixture(autouse=True)
    def _set_up(self, minio):
        self.s3 = minio.client
        self.make_driver = lambda: S3Driver(endpoint_url=minio.url, part_nbytes=5 << 20)

    def url(self, name):
        return f"s3://{BUCKET}/{name}"

    def seed(self, url, data):
        self.s3.put_object(Bucket=BUCKET, Key=Path(url).name, Body=data)

    def stored(self, url):
        with suppress(self.s3.exceptions.NoSuchKey):
            return self.s3.get_object(Bucket=BUCKET, Key=Path(url).name)["Body"].read()

    def leftovers(self, url):
        return open_uploads(self.s3, Path(url).name)


class TestRedis(DriverConformance):
    """`seed` and `stored` follow the layout in docs/stores.md."""

    @pytest.fixture(autouse=True, params=["in place", "redis-py", "cluster"])
    def _set_up(self, request):
        is_cluster = request.param == "cluster"
        server = request.getfixturevalue("redis_cluster" if is_cluster else "redis_server")
        self.redis, self.seeded = server.client, set()
        self.url = lambda name: f"{server.url}/{name}"
        self.make_driver = lambda: RedisDriver(in_place=request.param != "redis-py")
        yield
        server.client.flushall()

    def seed(self, url, data):
        key, generation, step = f"aiotensor:{Path(url).name}", secrets.token_hex(16), 700_000
        for number, start in enumerate(range(0, len(data), step)):
            self.redis.set(f"{key}:{generation}:{number}", data[start : start + step])
        head = {"layout": 1, "generation": generation, "size": len(data), "chunk_nbytes": step}
        self.redis.set(key, json.dumps(head))
        self.seeded |= set(self.redis.scan_iter(f"{key}:{generation}:*"))

    def stored(self, url):
        key = f"aiotensor:{Path(url).name}"
        if value := self.redis.get(key):
            head = json.loads(value)
            self.seeded |= set(self.redis.scan_iter(f"{key}:{head['generation']}:*"))
            count = -(-head["size"] // head["chunk_nbytes"])
            return b"".join(self.redis.get(f"{key}:{head['generation']}:{n}") for n in range(count))

    def leftovers(self, url):
        return set(self.redis.scan_iter(f"aiotensor:{Path(url).name}:*")) - self.seeded


class TestTheExample(DriverConformance):
    @pytest.fixture(autouse=True)
    def _set_up(self, tmp_path):
        self.make_driver = lambda: SqliteDriver(database=tmp_path / "weights.db")
        with closing(
            sqlite3.connect(tmp_path / "weights.db", isolation_level=None, timeout=60)
        ) as self.database:
            yield

    def url(self, name):
        return f"sqlite://{name}"

    def seed(self, url, data):
        version = secrets.token_hex()
        self.database.execute("INSERT INTO chunks VALUES (?, 0, ?)", (version, data))
        upsert = (
            "INSERT INTO objects VALUES (?1,?2,?3) ON CONFLICT DO UPDATE SET version=?2, size=?3"
        )
        self.database.execute(upsert, (url, version, len(data)))

    def stored(self, url):
        query = (
            "SELECT data FROM objects LEFT JOIN chunks USING (version) WHERE url=? ORDER BY start"
        )
        rows = self.database.execute(query, (url,)).fetchall()
        return b"".join(data or b"" for (data,) in rows) if rows else None

    def leftovers(self, url):
        query = "SELECT version FROM chunks EXCEPT SELECT version FROM objects"
        return self.database.execute(query).fetchall()


def driver_that_reads_with(read):
    """Return a driver class whose sources read with the faulty function `read`."""

    class Broken(memory.MemoryDriver):
        @asynccontextmanager
        async def open(self, url):
            source = memory.MemorySource(memory.objects[url].data)

            async def read_into(buffer, *, offset):
                await read(url, source.data, buffer, offset)

            source.read_into = read_into
            yield source

    return Broken


async def read_short(url, data, buffer, offset):
    nbytes = min(len(buffer), 4 << 20)
    buffer[:nbytes] = data[offset : offset + nbytes]


async def read_latest(url, data, buffer, offset):
    buffer[:] = memory.objects[url].data[offset : offset + len(buffer)]


async def read_despite_cancellation(url, data, buffer, offset):
    """Write to the buffer even after the read has been cancelled."""

    async def fill():
        await asyncio.sleep(0.02)
        buffer[:] = data[offset : offset + len(buffer)]

    await asyncio.shield(fill())


class PublishesEarly(memory.MemoryDriver):
    async def write(self, url, chunks, **_):
        data = b""
        async for chunk in chunks:
            data += chunk
            memory.objects[url] = memory.MemorySource(data)


class ChecksThenPublishes(memory.MemoryDriver):
    """Leaves a gap between checking `overwrite` and publishing."""

    async def write(self, url, chunks, *, overwrite, **_):
        data = b"".join([bytes(chunk) async for chunk in chunks])
        if url in memory.objects and not overwrite:
            raise FileExistsError
        await asyncio.sleep(0.01)
        memory.objects[url] = memory.MemorySource(data)


class KeepsChunks(memory.MemoryDriver):
    """Keeps the buffers without copying them, and ignores the conditions."""

    async def write(self, url, chunks, **_):
        memory.objects[url] = memory.MemorySource(b"".join([chunk async for chunk in chunks]))


def driver_with(**members):
    return type("Broken", (memory.MemoryDriver,), members)


def not_implemented(*_):
    raise NotImplementedError


async def nothing(*_):
    return {}


@pytest.mark.parametrize(
    ("driver", "test"),
    [
        *(
            (driver_with(**{member: not_implemented}), f"test_{member}")
            for member in ("sibling", "resolve", "list_folder", "is_within_folder")
        ),
        (driver_with(sibling=lambda self, url, name: url), "test_sibling"),
        (driver_with(sibling=lambda self, url, name: name), "test_sibling"),
        (driver_with(list_folder=nothing), "test_list_folder"),
        (driver_with(is_within_folder=nothing), "test_is_within_folder"),
        (driver_with(concurrency=0), "test_attributes"),
        (driver_that_reads_with(read_short), "test_reads_fill_their_buffers"),
        (driver_that_reads_with(read_latest), "test_a_source_never_mixes_versions"),
        (
            driver_that_reads_with(read_despite_cancellation),
            "test_a_cancelled_read_leaves_its_buffer_alone",
        ),
        (PublishesEarly, "test_nothing_is_published_early"),
        (PublishesEarly, "test_a_failed_write_changes_nothing"),
        (PublishesEarly, "test_a_cancelled_write_changes_nothing"),
        (ChecksThenPublishes, "test_one_of_several_conditional_writers_wins"),
        (KeepsChunks, "test_writes"),
        (KeepsChunks, "test_no_overwrite_holds_in_a_race"),
    ],
)
def test_the_suite_catches_a_broken_driver(monkeypatch, driver, test):
    monkeypatch.setattr(memory, "objects", {})
    suite = TestMemory()
    suite.make_driver = driver
    with pytest.raises(AssertionError):
        getattr(suite, test)()


def test_the_suite_names_its_public_module():
    assert DriverConformance.__module__ == "aiotensor.testing"
