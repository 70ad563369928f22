"""The reads, writes and assertions that the conformance tests are made of."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import SkipTest

from aiotensor.core.errors import translate_os_errors

_BUFFER_NBYTES = (3 << 20) + 1  # odd, so that buffers do not line up with a store's own units


def random_bytes(nbytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(nbytes)


def require(condition: object, message: str) -> None:
    """Like `assert`, but also works under `python -O`."""
    if not condition:
        raise AssertionError(message)


@contextmanager
def raising(expected: type[BaseException], action: str) -> Iterator[None]:
    """Require the body to raise `expected`, or an `OSError` that translates to it."""
    try:
        with translate_os_errors():
            yield
    except expected:
        return
    raise AssertionError(f"{action} must raise {expected.__name__}")


@contextmanager
def not_raising(member: str) -> Iterator[None]:
    """Require an optional member to work. aiotensor calls every member that a driver has."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{member} raised {error!r}; implement it or leave it out") from error


def name_of(url: str) -> str:
    return url.rpartition("/")[2]


async def require_content(driver: Any, url: str, content: bytes, member: str) -> None:
    """Require that `url`, which the driver's `member` returned, is an object with `content`."""
    with not_raising(f"opening the URL from {member}"):
        async with driver.open(url) as source:
            is_right = (
                source.size == len(content) and await read_range(source, 0, len(content)) == content
            )
    require(is_right, f"{member} returned the URL of another object")


async def read_range(source: Any, offset: int, nbytes: int) -> bytes:
    """Read a range into the middle of a larger buffer, as the pipeline does."""
    memory = bytearray(b"\xa5") * (nbytes + 2)
    await source.read_into(memoryview(memory)[1:-1], offset=offset)
    return bytes(memory[1:-1])


async def _reused_buffers(
    data: bytes, at_end: Callable[[], Awaitable[object]] | None = None
) -> AsyncIterator[memoryview]:
    """Yield `data` for a driver's `write`, and await `at_end` before the iteration ends.

    Every buffer is a view of the same memory, which is zeroed when the next one is requested.
    That exposes a driver that keeps a buffer instead of copying it.
    """
    memory = bytearray(_BUFFER_NBYTES)
    for start in range(0, len(data), _BUFFER_NBYTES):
        content = data[start : start + _BUFFER_NBYTES]
        memory[: len(content)] = content
        yield memoryview(memory)[: len(content)]
        memory[:] = bytes(_BUFFER_NBYTES)
    if at_end:
        await at_end()


async def write_object(
    driver: Any,
    url: str,
    data: bytes,
    at_end: Callable[[], Awaitable[object]] | None = None,
    **options: Any,
) -> None:
    """Write `data`, and await `at_end` after the driver has received it but before it publishes.

    Skips the test if the driver cannot write, or refuses a condition in `options`.
    """
    if not hasattr(driver, "write"):
        raise SkipTest("the driver only reads")
    defaults = {"size": len(data), "overwrite": True, "if_version": None, "durable": True}
    try:
        with translate_os_errors():
            await driver.write(url, _reused_buffers(data, at_end), **(defaults | options))
    except ValueError:
        if options.keys() & {"overwrite", "if_version"}:
            raise SkipTest("the driver refuses the condition") from None
        raise
