"""Local files and file objects: atomic saves, unusual paths, and changes during a load."""

import asyncio
import errno
import fcntl
import gzip
import io
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import aiotensor
from aiotensor.core.fileio import write_buffers
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, model

OLD = {"old": torch.ones(3)}


@pytest.fixture
async def old(path):
    """A saved checkpoint. After the test it must be unchanged, and alone in its folder."""
    await aiotensor.save(OLD, path)
    yield path
    assert_same(await aiotensor.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


async def test_a_save_that_raises_half_way(old):
    def fail(done, total):
        if done:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await aiotensor.save(model(), old, progress=fail)


@pytest.mark.parametrize("steps", range(0, 60, 4))
async def test_a_save_that_is_cancelled_at_any_point(old, steps):
    descriptors = os.listdir("/dev/fd")
    task = asyncio.create_task(
        aiotensor.save(model(), old, progress=lambda done, _: done and task.cancel())
    )
    for _ in range(steps):
        await asyncio.sleep(0.0001)
    while not task.done():  # cancel repeatedly, so that the clean-up is cancelled too
        task.cancel()
        await asyncio.sleep(0)
    assert task.cancelled()
    assert os.listdir("/dev/fd") == descriptors


async def test_a_full_disk(old, monkeypatch):
    pwrite = os.pwrite

    def fill_up(fd, views, offset):
        if offset > MIB:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(fd, views[0], offset)

    monkeypatch.setattr(os, "pwritev", fill_up)
    with pytest.raises(aiotensor.TransportError, match="No space"):
        await aiotensor.save(model(), old)


async def test_a_killed_save(path):
    await aiotensor.save(OLD, path)
    script = (
        "import os, sys, torch, aiotensor\n"
        "aiotensor.sync.save([torch.ones(1 << 23)], sys.argv[1],"
        " progress=lambda done, total: done and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert_same(await aiotensor.load(path), OLD)


async def test_overwrite_false(old):
    with pytest.raises(aiotensor.AlreadyExistsError) as caught:
        await aiotensor.save(model(), old, overwrite=False)
    assert isinstance(caught.value, FileExistsError)


async def test_one_of_several_racing_first_saves_wins(path):
    saves = (aiotensor.save([n, model()], path, overwrite=False) for n in range(4))
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    [winner] = [
        n for n, o in enumerate(outcomes) if not isinstance(o, aiotensor.AlreadyExistsError)
    ]
    assert_same(await aiotensor.load(path), [winner, model()])


@pytest.mark.parametrize(
    ("durable", "expected"), [(True, ["file", "rename", "folder"]), (False, ["rename"])]
)
async def test_the_order_of_a_durable_save(path, monkeypatch, durable, expected):
    calls, replace = [], os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: calls.append("folder" if os.path.isdir(fd) else "file")
    )
    monkeypatch.setattr(os, "replace", lambda *paths: calls.append("rename") or replace(*paths))
    await aiotensor.save(OLD, path, durable=durable)
    assert calls == expected


async def test_a_save_sets_the_same_mode_as_an_ordinary_write(path):
    umask = os.umask(0o022)
    try:
        await aiotensor.save(OLD, path)
        assert path.stat().st_mode & 0o777 == 0o644
        path.chmod(0o660)
        await aiotensor.save(OLD, path)
        assert path.stat().st_mode & 0o777 == 0o660
    finally:
        os.umask(umask)


async def test_a_save_follows_a_symbolic_link(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    await aiotensor.save(OLD, link)
    assert link.is_symlink()
    assert_same(await aiotensor.load(path), OLD)


async def test_only_regular_files_are_read_or_replaced(path):
    os.mkfifo(path)
    with pytest.raises(aiotensor.NotFoundError, match="regular"):
        await aiotensor.load(path)
    for destination in (path, path.parent):
        with pytest.raises(aiotensor.AccessError, match="regular"):
            await aiotensor.save(OLD, destination)
    assert path.is_fifo()


@pytest.mark.parametrize("options", [{}, {"prune": True}, {"prune": True, "max_shard_bytes": 8}])
async def test_a_save_creates_its_folders(tmp_path, options):
    await aiotensor.save(OLD, tmp_path / "a/b/model.aiot", **options)
    assert_same(await aiotensor.load(tmp_path / "a/b"), OLD)


async def test_a_save_creates_no_folder_called_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(aiotensor.NotFoundError):
        await aiotensor.save(OLD, "~/model.aiot")
    assert not os.listdir()


async def test_missing_and_unreadable(path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"model\.aiot"):
        await aiotensor.load(path)
    path.touch()
    with pytest.raises(aiotensor.NotFoundError, match="Not a directory"):
        await aiotensor.save(OLD, path / "below")

    def deny(*_):  # chmod would not stop a test that runs as root
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "open", deny)
    with pytest.raises(aiotensor.AccessError):
        await aiotensor.load(path)


async def test_odd_paths(tmp_path):
    path = tmp_path / ("a?b#c %41 é" + "x" * 230)
    await aiotensor.save(OLD, path)
    assert_same(await aiotensor.load(path.as_uri()), OLD)
    with pytest.raises(aiotensor.NotFoundError, match=r"\\x1b"):
        await aiotensor.load(tmp_path / "\x1b[2J")


async def test_the_suffix_of_a_path_with_a_question_mark(tmp_path):
    await aiotensor.save(OLD, tmp_path / "a?b.safetensors")
    async with aiotensor.open(tmp_path / "a?b.safetensors") as checkpoint:
        assert checkpoint.format == "safetensors"


async def test_short_reads_and_writes_are_continued(path, monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwritev", lambda fd, views, at: pwrite(fd, b"".join(views)[:7], at))
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:5]], at))
    await aiotensor.save(blocks(3, 1000), path)
    assert_same(await aiotensor.load(path), blocks(3, 1000))


@pytest.mark.parametrize("step", [1, 3, 4, 5, 100])
def test_a_short_write_may_end_anywhere_among_its_buffers(path, monkeypatch, step):
    monkeypatch.setattr(os, "pwritev", lambda fd, bs, at: os.pwrite(fd, b"".join(bs)[:step], at))
    with path.open("wb") as file:
        write_buffers(
            file.fileno(), [memoryview(part) for part in (b"abcd", b"", b"e", b"fghij")], 1
        )
    assert path.read_bytes() == b"\0abcdefghij"


async def test_blocks_that_wait_for_a_slow_disk_are_written_together(path, monkeypatch):
    counts, pwritev = [], os.pwritev

    def slow(fd, views, offset):
        counts.append(len(views))
        time.sleep(0.2)
        return pwritev(fd, views, offset)

    monkeypatch.setattr(os, "pwritev", slow)
    await aiotensor.save(state := blocks(8, 8 * MIB), path, durable=False)
    assert max(counts) > 1
    assert_same(await aiotensor.load(path), state)


async def test_load_change_and_save_to_the_same_path(path):
    await aiotensor.save(model(), path)
    async with aiotensor.open(path) as before:
        state = await aiotensor.load(path)
        state["bias"].zero_()
        await aiotensor.save(state, path)
        assert_same(await before.get("bias"), model()["bias"])
    assert_same(await aiotensor.load(path), state)


async def test_a_file_written_in_place_during_a_load(path):
    await aiotensor.save(model(), path)
    os.utime(path, (0, 0))
    async with aiotensor.open(path, verify=False) as checkpoint:
        with path.open("r+b") as file:
            file.write(saved(model(1)))
        with pytest.raises(aiotensor.SourceChangedError):
            await checkpoint.get("embed")


async def test_file_objects_are_read_from_their_position_and_left_there(path):
    with path.open("w+b") as file:
        file.write(b"prefix")
        await aiotensor.save(model(), file)
        file.seek(6)
        assert_same(await aiotensor.load(file), model())
        assert file.tell() == 6


async def test_a_compressed_file_object(path):
    with gzip.open(path, "wb", compresslevel=1) as file:
        await aiotensor.save(blocks(3, 100_000), file)
    with gzip.open(path) as file:
        assert_same(await aiotensor.load(file), blocks(3, 100_000))


async def test_a_pipe():
    source, sink = os.pipe()

    def send():
        with open(sink, "wb", buffering=0) as file:
            aiotensor.sync.save(model(), file)

    sender = threading.Thread(target=send)
    sender.start()
    with open(source, "rb") as file:
        assert_same(await aiotensor.load(file), model())
    sender.join()


async def test_a_failed_save_to_a_file_object_is_rolled_back():
    buffer = io.BytesIO()
    buffer.write(b"prefix")
    with pytest.raises(ZeroDivisionError):
        await aiotensor.save(model(), buffer, progress=lambda done, _: done and 1 / 0)
    assert buffer.getvalue() == b"prefix"


async def test_a_file_object_is_never_overwritten():
    buffer = io.BytesIO()
    await aiotensor.save({"old": 1}, buffer)
    buffer.seek(0)
    with pytest.raises(ValueError, match="not at its end"):
        await aiotensor.save({}, buffer)
    assert await aiotensor.load(buffer) == {"old": 1}


@pytest.mark.parametrize("end", ["out/", "run#1.aiot", "run?1.aiot"])
async def test_an_ambiguous_destination_is_refused(tmp_path, end):
    with pytest.raises(ValueError, match=r"folder|%23"):
        await aiotensor.save({}, f"file://{tmp_path}/{end}")
    assert not list(tmp_path.iterdir())


async def test_waiting_for_a_lock_can_be_cancelled(path):
    await aiotensor.save({"old": 1}, path)
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aiotensor.save({}, path), 0.2)
    assert await aiotensor.load(path) == {"old": 1}
