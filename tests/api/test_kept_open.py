"""Checkpoints without a `with` block, as notebooks use them."""

import asyncio
import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

import aiotensor
from aiotensor import sync
from tests.support.compare import assert_same
from tests.support.interrupts import resources, wait_until

STATE = {"a": torch.ones(2, 3), "b": torch.zeros(4)}


def save_and_watch(path):
    """Save STATE, and return a function that tells whether no thread or file has been left."""
    sync.save(STATE | {"step": 7}, path)
    before = resources()

    def is_released():
        threads, descriptors = resources()
        return threads <= before[0] and descriptors <= before[1]

    return is_released


def check_names(checkpoint):
    assert list(checkpoint) == list(checkpoint.keys()) == ["a", "b"] and len(checkpoint) == 2
    assert "a" in checkpoint and "step" not in checkpoint
    with pytest.raises(KeyError, match="did you mean 'a'"):
        checkpoint["aa"]
    with pytest.raises(TypeError):
        checkpoint[0]
    assert "2 tensors, 40 B" in repr(checkpoint) and "[2, 3]" in checkpoint._repr_html_()


async def test_awaiting_in_one_task_and_using_in_another(path):
    is_released = save_and_watch(path)
    [checkpoint] = await asyncio.gather(aiotensor.open(path))
    check_names(checkpoint)
    assert_same(await asyncio.create_task(checkpoint["a"]), STATE["a"])
    await asyncio.gather(checkpoint.aclose(), checkpoint.aclose())
    assert is_released()
    check_names(checkpoint)
    with pytest.raises(ValueError, match="closed"):
        await checkpoint["a"]
    async with await aiotensor.open(path):
        assert not is_released()
    assert is_released()
    with pytest.raises(aiotensor.NotFoundError):
        await aiotensor.open(path.with_name("absent"))


async def test_an_awaited_checkpoint_lives_as_long_as_its_stream(path):
    is_released = save_and_watch(path)
    stream = (await aiotensor.open(path)).stream()
    assert_same({name: tensor async for name, tensor in stream}, STATE)
    del stream
    async with asyncio.timeout(60):
        while not is_released():
            await asyncio.sleep(0.001)


def test_the_end_of_the_loop_closes_a_checkpoint(path):
    is_released = save_and_watch(path)

    async def open_it():
        return await aiotensor.open(path)

    checkpoint = asyncio.run(open_it())
    assert is_released()
    with pytest.raises(ValueError, match="closed"):
        asyncio.run(checkpoint["a"])
    asyncio.run(checkpoint.aclose())


def test_blocking_use_from_several_threads(path):
    is_released = save_and_watch(path)
    checkpoint = sync.open(path)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(checkpoint.__getitem__, "aaaa")), [STATE["a"]] * 4)
    check_names(checkpoint)
    assert_same(dict(checkpoint), STATE)
    checkpoint.close()
    checkpoint.close()
    assert is_released()
    with pytest.raises(ValueError, match="closed"):
        checkpoint["a"]


def test_a_blocking_checkpoint_lives_as_long_as_its_stream(path):
    is_released = save_and_watch(path)
    gc.disable()  # a reference cycle would delay the release
    try:
        assert_same(dict(sync.open(path).stream()), STATE)
        wait_until(is_released)
    finally:
        gc.enable()


def test_errors_wait_for_the_block_or_the_first_use(path):
    entered, used, later = (sync.open(path) for _ in range(3))
    with pytest.raises(aiotensor.NotFoundError), entered:
        pass
    assert used and "NotFoundError" in repr(used) and used._repr_html_() is None
    with pytest.raises(aiotensor.NotFoundError):
        len(used)
    sync.save({}, path)
    with ExitStack() as stack:
        for checkpoint in map(stack.enter_context, (used, later)):
            assert checkpoint and len(checkpoint) == 0
    with pytest.raises(RuntimeError, match="only once"), later:
        pass
    unused = sync.open(path)
    unused.close()
    with pytest.raises(ValueError, match="closed"):
        len(unused)


async def test_the_table_is_bounded_and_escaped(path):
    names = ["<script>\x1b[2J", "x" * 10_000, *map(str, range(500))]
    await aiotensor.save(dict.fromkeys(names, STATE["b"]), path)
    async with aiotensor.open(path) as checkpoint:
        text, html = repr(checkpoint), checkpoint._repr_html_()
    assert r"<script>\x1b[2J" in text and r"&lt;script&gt;\x1b[2J" in html
    for shown in (text, html):
        assert "502 tensors" in shown and "462 more" in shown and len(shown) < 15_000
        assert shown.replace("\n", "").isprintable()


def test_forgotten_checkpoints_do_not_disturb_the_exit(path):
    script = """
        import asyncio, sys, aiotensor

        blocking = aiotensor.sync.open(sys.argv[1])
        awaited = asyncio.new_event_loop().run_until_complete(aiotensor.open(sys.argv[1]))
        print(len(blocking), len(awaited), "torch" in sys.modules)
    """
    sync.save(STATE, path)
    command = [sys.executable, "-c", textwrap.dedent(script), path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "2 2 False\n", "")
