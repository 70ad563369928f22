"""A driver's `open` is exited in the task that entered it."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
import pytest

import aiotensor
from aiotensor import sync
from aiotensor.drivers import memory
from tests.support.compare import assert_same
from tests.support.samples import blocks

URL = "bound://folder/model.aiot"
current_url = ContextVar("current_url")


class TaskBoundDriver(memory.MemoryDriver):
    """Its `open` holds a context variable and a task group, and records how it ends."""

    def __init__(self):
        self.entered = self.exited = 0
        self.groups = []

    async def before_yield(self):
        pass

    @asynccontextmanager
    async def open(self, url):
        task, token = asyncio.current_task(), current_url.set(url)
        self.entered += 1
        try:
            async with super().open(url) as source, anyio.create_task_group() as group:
                self.groups.append(group)
                group.start_soon(anyio.sleep_forever)
                await self.before_yield()
                yield source
                group.cancel_scope.cancel()
        finally:
            current_url.reset(token)
            self.exited += task is asyncio.current_task()


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(memory, "objects", {})
    driver = TaskBoundDriver()
    aiotensor.register_driver("bound", lambda: driver)
    yield driver
    assert driver.exited == driver.entered > 0


@pytest.mark.parametrize("max_shard_bytes", [None, 64])
async def test_every_call_that_opens(driver, path, max_shard_bytes):
    state = blocks(3, 64)
    for _ in range(2):
        await aiotensor.save(state, URL, max_shard_bytes=max_shard_bytes, prune=True)
    assert_same(await aiotensor.load(URL), state)
    assert_same(sync.load(URL), state)
    await aiotensor.convert(URL, path)
    async with aiotensor.open(URL) as checkpoint:
        assert_same({name: tensor async for name, tensor in checkpoint.stream()}, state)
    with pytest.raises(KeyError), sync.open(URL) as checkpoint:
        assert_same(dict(checkpoint.stream()), state)
        raise KeyError


async def test_a_cancellation_while_opening(driver):
    await aiotensor.save(blocks(1, 64), URL)

    async def cancel():
        loading.cancel()
        await asyncio.Event().wait()

    driver.before_yield = cancel
    loading = asyncio.create_task(aiotensor.load(URL))
    with pytest.raises(asyncio.CancelledError):
        await loading


async def test_a_source_is_not_read_after_its_context_has_ended(driver):
    await aiotensor.save(blocks(1), URL)
    async with aiotensor.open(URL) as checkpoint:
        driver.groups[-1].cancel_scope.cancel()
        while driver.exited < driver.entered:
            await asyncio.sleep(0)
        with pytest.raises(aiotensor.TransportError, match="has closed"):
            await checkpoint.get(next(iter(checkpoint.tensors)))


async def test_an_error_inside_the_task_group_keeps_its_meaning(driver):
    await aiotensor.save({"a": 1}, URL)
    errors = [aiotensor.NotFoundError("gone"), aiotensor.TransportError("busy", retryable=True)]

    async def fail():
        raise errors.pop()

    driver.before_yield = fail
    with pytest.raises(aiotensor.NotFoundError, match=f"{URL}: gone"):
        await aiotensor.load(URL)


async def test_a_task_of_the_group_fails_while_the_object_is_open(driver):
    async def fail():
        raise ConnectionError("reset")

    await aiotensor.save({"a": 1}, URL)
    with pytest.raises(aiotensor.TransportError, match=f"{URL}: reset"):
        async with aiotensor.open(URL):
            driver.groups[-1].start_soon(fail)
            while driver.exited < driver.entered:
                await asyncio.sleep(0)
