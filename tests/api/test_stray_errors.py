"""A process that is short of memory, descriptors or threads gets public errors, and recovers."""

import _thread
import errno
import itertools
import mmap
import subprocess
import sys
import threading

import pytest
import torch

import aiotensor
from aiotensor import sync
from aiotensor.core.threads import ThreadPool
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks

STATE = {"a": torch.ones(MIB), "b": torch.ones(MIB)}

FEW_DESCRIPTORS = """
import itertools, os, resource, sys, aiotensor

held = len(os.listdir("/dev/fd")) - 1
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
for spare in itertools.count():
    resource.setrlimit(resource.RLIMIT_NOFILE, (held + spare, limits[1]))
    try:
        aiotensor.sync.verify(sys.argv[1])
        break
    except aiotensor.TransportError as error:
        assert "too many open files" in str(error).lower(), error
print(spare)
"""


def test_each_number_of_spare_descriptors_from_the_first_call(path):
    sync.save(blocks(2, 64), path, max_shard_bytes=64)
    command = [sys.executable, "-c", FEW_DESCRIPTORS, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 2


def create(path, **options):
    with sync.create(path, **options) as writer:
        for name, tensor in STATE.items():
            writer.write(name, tensor)


def get(path, **options):
    with sync.open(path, **options) as checkpoint:
        dict(checkpoint.stream(dtype="float64"))


CALLS = {
    "load": lambda path, **options: sync.load(path, dtype="float64", **options),
    "save": lambda path, **options: sync.save(STATE, path, **options),
    "start_save": lambda path, **options: sync.start_save(STATE, path, **options).wait(),
    "create": create,
    "get": get,
}
NO_THREAD = "can't start new thread"
SHORTAGES = {
    "mapping": (mmap, "mmap", OSError(errno.ENOMEM, "Cannot allocate memory")),
    "thread": (threading.Thread, "start", RuntimeError(NO_THREAD)),
    "first thread": (_thread, "start_new_thread", RuntimeError(NO_THREAD)),
}


def failing_after(count, owner, name, error):
    """Return a stand-in that fails after `count` calls, and the list of its failures."""
    real, calls, failures = getattr(owner, name), itertools.count(), []

    def check():
        if next(calls) >= count:
            failures.append(name)
            raise type(error)(*error.args)

    def stand_in(*args, **options):
        check()
        return real(*args, **options)

    class Mapping(mmap.mmap):
        def __new__(cls, *args, **options):
            return stand_in(*args, **options)

    return Mapping if owner is mmap else stand_in, failures


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shortage", SHORTAGES)
def test_running_out_at_each_allocation(path, monkeypatch, call, shortage):
    # The stand-ins raise from this file, which would count as the application's code.
    monkeypatch.setitem(globals(), "__name__", "aiotensor.stand_ins")
    owner, name, error = SHORTAGES[shortage]
    sync.save(STATE, path)
    for count in itertools.count():
        stand_in, failures = failing_after(count, owner, name, error)
        with sync.Client() as client:
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, stand_in)
                try:
                    CALLS[call](path, client=client)
                except aiotensor.LimitError:
                    assert failures
            assert_same(sync.load(path, client=client), STATE)
        assert list(path.parent.iterdir()) == [path]
        if not failures:
            break
    assert count


def test_a_job_that_counted_on_a_thread_that_failed_to_start(monkeypatch):
    pool, queued = ThreadPool("test", 2), []

    def start(thread):
        queued.extend(pool.submit(int) for _ in range(2))  # the second is held back by the limit
        raise RuntimeError(NO_THREAD)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", start)
        pool.submit(int)
    assert [str(future.exception(timeout=0)) for future in queued] == [NO_THREAD] * 2
    assert pool.submit(int).result() == 0
    pool.shutdown()


async def test_torch_cannot_allocate_a_snapshot(path):
    huge = torch.ones(1).expand(1 << 60)
    with pytest.raises(aiotensor.LimitError, match="memory") as raised:
        await aiotensor.start_save(huge, path)
    assert raised.value.url == str(path)


async def test_the_applications_own_errors_are_left_alone(path):
    def transform(name, tensor):
        raise MemoryError

    await aiotensor.save(blocks(1, 64), path)
    with pytest.raises(MemoryError):
        await aiotensor.load(path, transform=transform)
    with pytest.raises(MemoryError):
        async with aiotensor.open(path):
            raise MemoryError


@pytest.mark.parametrize("text", ["\ud800", "\udc80"])
@pytest.mark.parametrize("suffix", [".aiot", ".safetensors", ".onnx"])
def test_a_lone_surrogate(tmp_path, text, suffix):
    source, path, tensor = tmp_path / "source.pt", tmp_path / f"model{suffix}", torch.ones(1)
    torch.save({text: tensor}, source)
    for call in (
        lambda: sync.save({text: tensor}, path),
        lambda: sync.save({"a": tensor}, path, rename={"a": text}),
        lambda: sync.save({"a": tensor}, path, metadata={"a": text}),
        lambda: sync.convert(source, path),
        lambda: sync.load(f"s3://bucket/{text}"),
        lambda: sync.load(f"redis://127.0.0.1:1/{text}"),
        lambda: sync.load(f"{path}\ud800"),
    ):
        with pytest.raises(ValueError, match="not valid Unicode") as raised:
            call()
        assert str(raised.value).isprintable()
    assert list(tmp_path.iterdir()) == [source]


async def test_an_os_error_from_progress_is_not_blamed_on_the_store(path):
    error = FileNotFoundError("the log's folder is gone")

    def progress(done, total):
        if done:
            raise error

    with pytest.raises(FileNotFoundError) as raised:
        await aiotensor.save(STATE, path, progress=progress)
    assert raised.value is error
