"""Saving to mounts that lack a POSIX call, report errors late, or rename as NFS does."""

import asyncio
import errno
import fcntl
import os

import aiofiles.os
import pytest
import torch

import aiotensor
from aiotensor.drivers.file import replace
from tests.support.compare import assert_same

OLD, NEW = ({"a": torch.full((4,), n), "b": torch.full((4,), n)} for n in (1.0, 2.0))
KEY, OTHER_KEY = bytes(32), bytes(range(32))
REFUSALS = [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL]


def refuse(monkeypatch, calls, number):
    def refused(*args, **options):
        raise OSError(number, os.strerror(number))

    for call in calls.split():
        monkeypatch.setattr(fcntl if call == "flock" else os, call, refused)
    monkeypatch.setattr(aiofiles.os, "remove", aiofiles.os.wrap(os.remove))


@pytest.fixture
def written_nbytes(monkeypatch):
    sizes, pwritev = [], os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *args: sizes.append(pwritev(*args)) or sizes[-1])
    return sizes


@pytest.mark.parametrize("number", REFUSALS)
@pytest.mark.parametrize("call", ["fchmod", "flock", "link", "utime", "unlink remove"])
async def test_a_save_does_without_a_nicety(path, monkeypatch, call, number):
    await aiotensor.save(OLD, path)
    path.chmod(0o600)
    with monkeypatch.context() as patch:
        refuse(patch, call, number)
        await aiotensor.save(NEW, path, max_shard_bytes=16, prune=True)
    assert_same(await aiotensor.load(path), NEW)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
async def test_a_mount_without_fsync(path, monkeypatch, number):
    refuse(monkeypatch, "fsync", number)
    await aiotensor.save(NEW, path)
    assert_same(await aiotensor.load(path), NEW)


async def test_a_folder_that_can_be_written_but_not_read(path, monkeypatch):
    real_open = os.open

    def open_files_only(name, *args):
        if os.path.isdir(name):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(name, *args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_files_only)
        refuse(patch, "listdir", errno.EACCES)
        await aiotensor.save(OLD, path, max_shard_bytes=16)
        await aiotensor.save(NEW, path, prune=True)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("number", REFUSALS)
@pytest.mark.parametrize("max_shard_bytes", [None, 16])
@pytest.mark.parametrize(
    ("calls", "overwrite", "message"),
    [("rename replace", True, "cannot rename.*s3://"), ("link", False, "hard link.*overwrite")],
)
async def test_a_needed_call_is_missed_before_any_data_is_written(
    path, monkeypatch, written_nbytes, calls, overwrite, message, max_shard_bytes, number
):
    refuse(monkeypatch, calls, number)
    with pytest.raises(aiotensor.TransportError, match=message) as raised:
        await aiotensor.save(NEW, path, overwrite=overwrite, max_shard_bytes=max_shard_bytes)
    assert raised.value.url == str(path)
    assert not written_nbytes and not list(path.parent.iterdir())


async def test_rekey_needs_a_lock(path, monkeypatch, written_nbytes):
    await aiotensor.save(OLD, path, key=KEY)
    written_nbytes.clear()
    refuse(monkeypatch, "flock", errno.ENOLCK)
    with pytest.raises(aiotensor.TransportError, match=r"cannot lock.*convert"):
        await aiotensor.rekey(path, key=KEY, new_key=OTHER_KEY)
    assert not written_nbytes and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("durable", [True, False])
async def test_a_write_error_that_only_close_reports(path, monkeypatch, durable):
    await aiotensor.save(OLD, path)
    lossy, close = set(), os.close

    def drop(fd, buffers, offset):
        lossy.add(fd)
        return sum(map(len, buffers))

    def close_and_report(fd):
        close(fd)
        if fd in lossy:
            lossy.remove(fd)
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "pwritev", drop)
    monkeypatch.setattr(os, "close", close_and_report)
    with pytest.raises(aiotensor.StoreFullError):
        await aiotensor.save(NEW, path, durable=durable)
    assert_same(await aiotensor.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "call",
    [
        lambda path: aiotensor.save(NEW, path, key=KEY, max_shard_bytes=16, prune=True),
        lambda path: aiotensor.rekey(path, key=KEY, new_key=OTHER_KEY),
        lambda path: aiotensor.convert(path, path, key=KEY, new_key=OTHER_KEY),
    ],
    ids=["save", "rekey", "convert"],
)
async def test_neither_file_is_open_during_the_rename(path, monkeypatch, call):
    await aiotensor.save(OLD, path, key=KEY)
    were_open, real_replace = [], os.replace

    def look_and_replace(source, target):
        if target == str(path):
            held = {os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")}
            were_open.append(held & {source, target})
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", look_and_replace)
    await call(path)
    assert were_open == [set()]


@pytest.mark.parametrize("call", ["replace", "link"])
async def test_a_commit_that_nfs_sends_twice(path, monkeypatch, call):
    real = getattr(os, call)

    def twice(source, target):
        real(source, target)
        if target == str(path):
            real(source, target)

    monkeypatch.setattr(os, call, twice)
    await aiotensor.save(NEW, path, max_shard_bytes=16, overwrite=call == "replace")
    assert_same(await aiotensor.load(path), NEW)


async def test_no_save_gets_between_the_check_and_the_rename_of_a_rekey(path, monkeypatch):
    await aiotensor.save(OLD, path, key=KEY)
    loop, real_replace, publish = (
        asyncio.get_running_loop(),
        os.replace,
        replace.Replacement.publish,
    )
    was_kept_out, rivals = asyncio.Event(), []

    def publish_and_tell(file):
        if not (is_published := publish(file)):
            loop.call_soon_threadsafe(was_kept_out.set)
        return is_published

    async def start_rival():
        rivals.append(asyncio.create_task(aiotensor.save(NEW, path)))
        await asyncio.wait_for(was_kept_out.wait(), 60)

    def replace_after_a_rival_tried(source, target):
        if not rivals:
            asyncio.run_coroutine_threadsafe(start_rival(), loop).result()
        real_replace(source, target)

    monkeypatch.setattr(replace.Replacement, "publish", publish_and_tell)
    monkeypatch.setattr(os, "replace", replace_after_a_rival_tried)
    await aiotensor.rekey(path, key=KEY, new_key=OTHER_KEY)
    await rivals[0]
    assert_same(await aiotensor.load(path), NEW)
    assert list(path.parent.iterdir()) == [path]
