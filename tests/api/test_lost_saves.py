"""A save is published whole, or the caller is told that it was not."""

import asyncio
import gc
import inspect
import itertools
import subprocess
import sys
import textwrap
import warnings
from contextlib import suppress
from unittest import mock

import pytest
import torch

import aiotensor
from aiotensor import sync
from tests.support.interrupts import wait_until

URL = "test://user:hunter2@model"


def run_script(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_an_emergency_save_while_another_error_is_handled(path):
    try:
        raise RuntimeError("the loss is NaN")
    except RuntimeError:
        with sync.create(path) as writer:
            writer.write("step", 7)
    assert writer.receipt.url == str(path)
    assert sync.load(path) == {"step": 7}


@pytest.mark.parametrize("is_behind_another", [False, True])
async def test_a_write_that_is_cancelled_at_each_turn_of_the_loop(store, is_behind_another):
    for turns in itertools.count():
        store.objects.clear()
        with suppress(ValueError):
            async with aiotensor.create(URL) as writer:
                first = asyncio.create_task(writer.write("a", torch.ones(2)))
                if not is_behind_another:
                    await first
                second = asyncio.create_task(writer.write("b", torch.ones(2)))
                for _ in range(turns):
                    await asyncio.sleep(0.001 if turns > 5 else 0)
                second.cancel()
                await asyncio.gather(first, second, return_exceptions=True)
        if not second.cancelled():
            break
        assert not store.objects
        with pytest.raises(ValueError, match="not been published"):
            assert writer.receipt
    assert turns > 1
    assert list(await aiotensor.load(URL)) == ["a", "b"]


async def test_a_write_that_is_never_awaited(store):
    with pytest.raises(ValueError, match="nothing was published"):
        async with aiotensor.create(URL) as writer:
            writer.write("a", 1).close()
    assert not store.objects


async def test_a_write_that_is_left_running_is_included(store):
    async with aiotensor.create(URL) as writer:
        writing = asyncio.create_task(writer.write("a", 1))
    await writing
    assert await aiotensor.load(URL) == {"a": 1}


async def test_an_error_that_is_not_a_refusal_ends_the_writer(store):
    class Unreadable(dict):
        def items(self):
            raise RuntimeError("cannot list")

    with pytest.raises(ValueError, match="nothing was published"):
        async with aiotensor.create(URL) as writer:
            with pytest.raises(RuntimeError):
                await writer.write("a", Unreadable(x=1))
    assert not store.objects


async def never(number):
    await asyncio.Event().wait()


async def fail(number):
    raise aiotensor.StoreFullError("no room")


def test_a_save_that_outlasts_its_loop(store):
    store.before_chunk = never
    with pytest.warns(aiotensor.AiotensorWarning, match="to test://model was cut short"):
        asyncio.run(aiotensor.start_save({"w": torch.ones(2)}, URL))


@pytest.mark.parametrize("is_dropped_first", [False, True])
async def test_a_failure_that_nobody_waits_for(store, is_dropped_first):
    store.before_chunk = fail
    with pytest.warns(aiotensor.AiotensorWarning, match="StoreFullError.*no room") as caught:
        pending = await aiotensor.start_save({}, URL)
        while not is_dropped_first and not pending.done():
            await asyncio.sleep(0.001)
        del pending
        while not caught:
            await asyncio.sleep(0.001)
    assert len(caught) == 1 and "hunter2" not in str(caught[0].message)


def test_a_blocking_failure_that_nobody_waits_for(store):
    store.before_chunk = fail
    with pytest.warns(aiotensor.AiotensorWarning, match="no room"), sync.Client() as client:
        pending = sync.start_save({}, URL, client=client)
        wait_until(pending.done)
        del pending


async def test_a_caller_who_knows_is_not_warned(store):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        await (await aiotensor.start_save({}, URL)).wait()
        store.before_chunk = never
        await (await aiotensor.start_save({}, URL)).cancel()
        sync.start_save({}, URL).cancel()
        store.before_chunk = fail
        with pytest.raises(aiotensor.StoreFullError):
            await (await aiotensor.start_save({}, URL)).wait()
        with pytest.raises(aiotensor.StoreFullError):
            sync.start_save({}, URL).wait()
        gc.collect()
    assert not caught


def test_at_exit(path):
    script = """
        import asyncio, atexit, sys

        def save_last():
            sync.start_save("at exit", sys.argv[1])

        if sys.version_info[:2] != (3, 12):  # Python 3.12 starts no threads at exit
            atexit.register(save_last)

        import aiotensor
        from aiotensor import sync

        class Stalled:
            async def write(self, *args, **options):
                await asyncio.Event().wait()

        aiotensor.register_driver("stalled", Stalled)
        loop = asyncio.new_event_loop()
        stalled = loop.run_until_complete(aiotensor.start_save({}, "stalled://a"))
        failed = sync.start_save({}, sys.argv[1] + "\\0")
    """
    done = run_script(script, path)
    assert "stalled://a was cut short" in done.stderr
    assert "failed with ValueError" in done.stderr
    assert sys.version_info[:2] == (3, 12) or sync.load(path) == "at exit"


async def test_write_is_a_coroutine_function_although_it_counts_its_calls(path):
    async with aiotensor.create(path) as writer:
        assert inspect.iscoroutinefunction(writer.write)
        assert list(inspect.signature(writer.write).parameters) == ["name", "tensor"]
    for double in (
        mock.Mock(spec=aiotensor.Writer),
        mock.create_autospec(aiotensor.Writer, instance=True),
    ):
        await double.write("a", 1)
        double.write.assert_awaited_once_with("a", 1)
