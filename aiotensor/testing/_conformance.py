"""The tests that every driver must pass. They need no plugin, and run their own loops."""

import asyncio
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, TypeVar
from unittest import SkipTest

from aiotensor.core.errors import (
    AlreadyExistsError,
    NotFoundError,
    SourceChangedError,
    translate_os_errors,
)
from aiotensor.core.tasks import cancel_and_wait, run_all

Suite = TypeVar("Suite", bound="DriverConformance")

_LARGE_NBYTES = (20 << 20) + 3  # more than one part or chunk on most stores
_PIECE_NBYTES = (3 << 20) + 1
_SECONDS = 120


class _InterruptedError(Exception):
    pass


def _noise(nbytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(nbytes)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@contextmanager
def _raising(kind: type[BaseException], message: str) -> Iterator[None]:
    try:
        with translate_os_errors():
            yield
    except kind:
        return
    raise AssertionError(f"{message} must raise {kind.__name__}")


async def _read(source: Any, offset: int, nbytes: int) -> bytes:
    """Into the middle of a larger buffer, as the pipeline does."""
    memory = bytearray(b"\xa5") * (nbytes + 2)
    await source.read_into(memoryview(memory)[1:-1], offset=offset)
    return bytes(memory[1:-1])


async def _pieces(
    data: bytes, at_end: Callable[[], Awaitable[object]] | None = None
) -> AsyncIterator[memoryview]:
    """Each from the same memory, which is spoilt when the next is requested."""
    memory = bytearray(_PIECE_NBYTES)
    for start in range(0, len(data), _PIECE_NBYTES):
        piece = data[start : start + _PIECE_NBYTES]
        memory[: len(piece)] = piece
        yield memoryview(memory)[: len(piece)]
        memory[:] = bytes(_PIECE_NBYTES)
    if at_end:
        await at_end()


async def _write(
    driver: Any,
    url: str,
    data: bytes,
    at_end: Callable[[], Awaitable[object]] | None = None,
    **options: Any,
) -> None:
    if not hasattr(driver, "write"):
        raise SkipTest("the driver only reads")
    usual = {"size": len(data), "overwrite": True, "if_version": None, "durable": True}
    try:
        with translate_os_errors():
            await driver.write(url, _pieces(data, at_end), **(usual | options))
    except ValueError:
        if options.keys() & {"overwrite", "if_version"}:
            raise SkipTest("the driver refuses the condition") from None
        raise


def _with_driver(
    test: Callable[[Suite, Any, str], Coroutine[Any, Any, None]],
) -> Callable[[Suite], None]:
    """Give the test a new driver, and the URL of an object that does not exist yet."""

    async def run(suite: Suite) -> None:
        async with AsyncExitStack() as cleanup:
            driver = await asyncio.to_thread(suite.make_driver)
            if hasattr(driver, "aclose"):
                cleanup.push_async_callback(driver.aclose)
            async with asyncio.timeout(_SECONDS):
                await test(suite, driver, suite.url(f"conformance-{secrets.token_hex(8)}"))

    def blocking(self: Suite) -> None:
        asyncio.run(run(self))

    return blocking


class DriverConformance:
    """Subclass this under a name that pytest collects, and supply the first four methods.

    `seed` and `stored` must reach the store by another route than the driver, so that a mistake
    made in both reading and writing cannot hide.
    """

    def make_driver(self) -> Any:
        raise NotImplementedError

    def url(self, name: str) -> str:
        """The URL of an object with this plain name."""
        raise NotImplementedError

    def seed(self, url: str, data: bytes) -> None:
        """Store `data`, replacing any object there."""
        raise NotImplementedError

    def stored(self, url: str) -> bytes | None:
        """What a reader would find, or None. Not needed for a driver that only reads."""
        raise NotImplementedError

    def leftovers(self, url: str) -> list[object]:
        """Any temporary files, open uploads or stray keys of writes to the URL."""
        return []

    @_with_driver
    async def test_a_missing_object(self, driver: Any, url: str) -> None:
        with _raising(NotFoundError, "opening a missing object"):
            async with driver.open(url):
                pass

    @_with_driver
    async def test_sizes(self, driver: Any, url: str) -> None:
        for nbytes in (0, 1, 70_000):
            self.seed(url, _noise(nbytes))
            async with driver.open(url) as source:
                _require(source.size == nbytes, f"size is {source.size}, not {nbytes}")

    @_with_driver
    async def test_reads_fill_their_buffers(self, driver: Any, url: str) -> None:
        self.seed(url, data := _noise(_LARGE_NBYTES))
        ranges = [(0, 1), (len(data) - 1, 1), (0, len(data)), (65_000, 1000), (5, 9 << 20)]
        async with driver.open(url) as source:
            for offset, nbytes in ranges:
                is_right = await _read(source, offset, nbytes) == data[offset : offset + nbytes]
                _require(is_right, f"{nbytes} bytes at {offset} were read short or wrong")

    @_with_driver
    async def test_concurrent_reads(self, driver: Any, url: str) -> None:
        self.seed(url, data := _noise(4 << 20))
        offsets = random.Random(1).sample(range(3 << 20), 48)
        async with driver.open(url) as source:
            found = await run_all(_read(source, offset, 300_000) for offset in offsets)
        expected = [data[offset : offset + 300_000] for offset in offsets]
        _require(found == expected, "concurrent reads got wrong bytes")

    @_with_driver
    async def test_a_source_never_mixes_versions(self, driver: Any, url: str) -> None:
        self.seed(url, old := _noise(4 << 20))
        async with driver.open(url) as source:
            await _read(source, 0, 1 << 20)
            self.seed(url, _noise(len(old), seed=1))
            with suppress(SourceChangedError):
                is_old = await _read(source, 1 << 20, 3 << 20) == old[1 << 20 :]
                _require(is_old, "a source gave bytes of a version that it did not open")

    @_with_driver
    async def test_versions(self, driver: Any, url: str) -> None:
        versions = []
        for seed in (0, None, 1):
            if seed is not None:
                self.seed(url, _noise(1000, seed))
            async with driver.open(url) as source:
                versions.append(source.version)
        if versions != [None] * 3:
            _require(isinstance(versions[0], str), "a version must be a string or None")
            _require(versions[0] == versions[1], "the version changed, though the object did not")
            _require(versions[1] != versions[2], "the object changed, but its version did not")

    @_with_driver
    async def test_a_cancelled_read_leaves_its_buffer_alone(self, driver: Any, url: str) -> None:
        self.seed(url, data := _noise(_LARGE_NBYTES))
        zeros = bytes(len(data))
        async with driver.open(url) as source:
            for delay in (0, 0.0002, 0.001, 0.004):
                memory = bytearray(len(data))
                reading = asyncio.ensure_future(source.read_into(memoryview(memory), offset=0))
                await asyncio.sleep(delay)
                await cancel_and_wait([reading])
                memory[:] = zeros
                await asyncio.sleep(0.1)
                _require(memory == zeros, "the buffer was written to after the read had ended")
            is_right = await _read(source, 100_000, 100_000) == data[100_000:200_000]
            _require(is_right, "a read after a cancelled one got wrong bytes")

    @_with_driver
    async def test_writes(self, driver: Any, url: str) -> None:
        for nbytes, size in [(_LARGE_NBYTES, None), (0, 0), (_LARGE_NBYTES, _LARGE_NBYTES), (1, 1)]:
            await _write(driver, url, data := _noise(nbytes, nbytes), size=size)
            _require(self.stored(url) == data, f"a write of {nbytes} bytes stored something else")

    @_with_driver
    async def test_nothing_is_published_early(self, driver: Any, url: str) -> None:
        async def look() -> None:
            _require(self.stored(url) == b"old", "the object changed before its write had ended")

        self.seed(url, b"old")
        await _write(driver, url, _noise(_LARGE_NBYTES), look)

    @_with_driver
    async def test_a_failed_write_changes_nothing(self, driver: Any, url: str) -> None:
        async def fail() -> None:
            raise _InterruptedError

        for before in (None, b"old"):
            if before:
                self.seed(url, before)
            with _raising(_InterruptedError, "a write whose chunks raise that"):
                await _write(driver, url, _noise(_LARGE_NBYTES), fail)
            self._check_untouched(url, before)

    @_with_driver
    async def test_a_cancelled_write_changes_nothing(self, driver: Any, url: str) -> None:
        async def cancel() -> None:
            writing.cancel()
            await asyncio.sleep(_SECONDS)

        self.seed(url, b"old")
        writing = asyncio.create_task(_write(driver, url, _noise(_LARGE_NBYTES), cancel))
        with _raising(asyncio.CancelledError, "a cancelled write"):
            await writing
        self._check_untouched(url, b"old")

    @_with_driver
    async def test_no_overwrite_holds_in_a_race(self, driver: Any, url: str) -> None:
        async def get_there_first() -> None:
            self.seed(url, b"first")

        for nbytes in (_LARGE_NBYTES, 10):
            with _raising(AlreadyExistsError, "overwrite=False on an object that exists by then"):
                await _write(driver, url, _noise(nbytes), get_there_first, overwrite=False)
            self._check_untouched(url, b"first")
        await _write(driver, other := f"{url}-free", b"new", overwrite=False)
        _require(self.stored(other) == b"new", "overwrite=False did not write a new object")

    @_with_driver
    async def test_if_version_holds_in_a_race(self, driver: Any, url: str) -> None:
        async def version() -> str:
            async with driver.open(url) as source:
                if source.version is None:
                    raise SkipTest("the driver has no versions")
                return str(source.version)

        async def replace() -> None:
            self.seed(url, b"newer")

        for nbytes in (_LARGE_NBYTES, 10):
            self.seed(url, b"old")
            with _raising(SourceChangedError, "if_version on an object that was replaced"):
                await _write(driver, url, _noise(nbytes), replace, if_version=await version())
            self._check_untouched(url, b"newer")
            await _write(driver, url, data := _noise(nbytes), if_version=await version())
            _require(self.stored(url) == data, "if_version did not replace the version given")

    @_with_driver
    async def test_racing_writers_leave_one_whole_object(self, driver: Any, url: str) -> None:
        contents = [_noise(_LARGE_NBYTES, seed) for seed in range(3)]
        await run_all(_write(driver, url, data) for data in contents)
        _require(self.stored(url) in contents, "racing writes left a mixture")

    @_with_driver
    async def test_one_of_several_conditional_writers_wins(self, driver: Any, url: str) -> None:
        async def race(**condition: Any) -> None:
            together, winners = asyncio.Barrier(3), []

            async def write(data: bytes) -> None:
                with suppress(AlreadyExistsError, SourceChangedError):
                    await _write(driver, url, data, together.wait, **condition)
                    winners.append(data)

            await run_all(write(secrets.token_bytes(10)) for _ in range(together.parties))
            _require(winners == [self.stored(url)], f"{len(winners)} writers met one condition")

        await race(overwrite=False)
        async with driver.open(url) as source:
            version = source.version
        if version is not None:
            with suppress(SkipTest):
                await race(if_version=version)

    @_with_driver
    async def test_delete(self, driver: Any, url: str) -> None:
        if not hasattr(driver, "delete"):
            raise SkipTest("the driver cannot delete")
        self.seed(url, b"old")
        await driver.delete(url)
        _require(self.stored(url) is None, "the object is still there")
        with _raising(NotFoundError, "deleting a missing object"):
            await driver.delete(url)

    def _check_untouched(self, url: str, before: bytes | None) -> None:
        _require(self.stored(url) == before, "a write that did not end well changed the object")
        _require(not (left := self.leftovers(url)), f"a write left {left} behind")
