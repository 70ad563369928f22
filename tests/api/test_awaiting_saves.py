"""A `PendingSave` in `await`, and in the functions of asyncio that take awaitables."""

import asyncio

import pytest
import torch

import aiotensor

STATE = {"w": torch.ones(4)}


async def test_the_first_await_starts_and_the_second_finishes(tmp_path):
    paths = [tmp_path / "a.aiot", tmp_path / "b.aiot"]
    saves = await asyncio.gather(*(aiotensor.start_save(STATE, path) for path in paths))
    assert all(isinstance(pending, aiotensor.PendingSave) for pending in saves)
    receipts = await asyncio.gather(*saves)
    assert [receipt.url for receipt in receipts] == list(map(str, paths))
    assert await saves[0] == await saves[0].wait() == receipts[0]


async def test_a_timeout_leaves_the_save_running(store):
    may_write = asyncio.Event()
    store.before_chunk = lambda _: may_write.wait()
    pending = await asyncio.create_task(aiotensor.start_save(STATE, "test://m"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pending, 0.001)
    assert not pending.done()
    may_write.set()
    assert (await asyncio.ensure_future(pending)).nbytes and store.objects


async def test_awaiting_raises_the_error_of_the_save(path):
    path.touch()
    with pytest.raises(aiotensor.AlreadyExistsError):
        await (await aiotensor.start_save(STATE, path, overwrite=False))
