"""The tests that every driver must pass.

Each test runs its own event loop, so the suite needs no pytest plugin for asyncio.
"""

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

_LARGE_NBYTES = (20 << 20) + 3  # large enough that most stores split the upload
_BUFFER_NBYTES = (3 << 20) + 1  # odd, so that buffers do not line up with a store's own units
_TIMEOUT_SECONDS = 120  # for each test


class _InterruptedError(Exception):
    """Raised by the input of a write, to make the write fail after it has sent its data."""


def _random_bytes(nbytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(nbytes)


def _require(condition: object, message: str) -> None:
    """Like `assert`, but also works under `python -O`."""
    if not condition:
        raise AssertionError(message)


@contextmanager
def _raising(expected: type[BaseException], action: str) -> Iterator[None]:
    """Require the body to raise `expected`, or an `OSError` that translates to it."""
    try:
        with translate_os_errors():
            yield
    except expected:
        return
    raise AssertionError(f"{action} must raise {expected.__name__}")


@contextmanager
def _not_raising(member: str) -> Iterator[None]:
    """Require an optional member to work. aiotensor calls every member that a driver has."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{member} raised {error!r}; implement it or leave it out") from error


def _name_of(url: str) -> str:
    return url.rpartition("/")[2]


async def _require_content(driver: Any, url: str, content: bytes, member: str) -> None:
    """Require that `url`, which the driver's `member` returned, is an object with `content`."""
    with _not_raising(f"opening the URL from {member}"):
        async with driver.open(url) as source:
            is_right = (
                source.size == len(content) and await _read(source, 0, len(content)) == content
            )
    _require(is_right, f"{member} returned the URL of another object")


async def _read(source: Any, offset: int, nbytes: int) -> bytes:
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


async def _write(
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


def _with_driver(
    test: Callable[[Suite, Any, str], Coroutine[Any, Any, None]],
) -> Callable[[Suite], None]:
    """Turn an async test into an ordinary test method.

    The test receives a new driver, and the URL of an object that does not exist yet.
    """

    async def run(suite: Suite) -> None:
        async with AsyncExitStack() as cleanup:
            driver = await asyncio.to_thread(suite.make_driver)
            if hasattr(driver, "aclose"):
                cleanup.push_async_callback(driver.aclose)
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await test(suite, driver, suite.url(f"conformance-{secrets.token_hex(8)}"))

    # No `functools.wraps`: pytest would then take `driver` and `url` for fixtures.
    def blocking(self: Suite) -> None:
        asyncio.run(run(self))

    return blocking


class DriverConformance:
    """A test suite that checks a driver against the contract of `aiotensor.Driver`.

    Subclass it under a name that pytest collects, and implement `make_driver`, `url`, `seed` and,
    if the driver can write or delete, `stored`. `leftovers` is optional. `seed` and `stored` must
    reach the store without using the driver. Otherwise a mistake that the driver makes in both
    reading and writing would go unnoticed.

    The tests cover short reads, mixed versions, cancellation, early or partial publishing,
    conditional writes, racing writers and every optional member that the driver has. A test raises
    `AssertionError` if the driver breaks the contract, and `unittest.SkipTest` if it needs a
    feature that the driver lacks or refuses.

    Example:
        ```python
        from aiotensor.testing import DriverConformance

        class TestBytes(DriverConformance):
            def make_driver(self):
                return BytesDriver()  # see `aiotensor.Driver`

            def url(self, name):
                return f"bytes://{name}"

            def seed(self, url, data):
                BytesDriver.objects[url] = data

            def stored(self, url):
                return BytesDriver.objects.get(url)
        ```
    """

    def make_driver(self) -> Any:
        """Create the driver to test. Called once for each test, in a worker thread.

        Returns:
            A new driver. If it has an `aclose` method, the suite calls it after the test.
        """
        raise NotImplementedError

    def url(self, name: str) -> str:
        """Choose where a test keeps its object.

        Args:
            name: A unique name that consists of letters, digits and hyphens.

        Returns:
            The URL of the object with that name. It must end with the name, because a test may
            append to it to name a second object.
        """
        raise NotImplementedError

    def seed(self, url: str, data: bytes) -> None:
        """Store an object without using the driver.

        Args:
            url: The URL of the object. Any object that is already there must be replaced.
            data: The content, which may be empty.
        """
        raise NotImplementedError

    def stored(self, url: str) -> bytes | None:
        """Read an object without using the driver. Not needed for a driver that only reads.

        Args:
            url: The URL of the object.

        Returns:
            The content that a reader would find, or None if there is no object.
        """
        raise NotImplementedError

    def leftovers(self, url: str) -> list[object]:
        """List what writes have left behind. A failed or cancelled write must leave nothing.

        Args:
            url: The URL that was written to.

        Returns:
            Any temporary files, unfinished uploads or stray keys. The default is an empty list.
        """
        return []

    @_with_driver
    async def test_a_missing_object(self, driver: Any, url: str) -> None:
        with _raising(NotFoundError, "opening a missing object"):
            async with driver.open(url):
                pass

    @_with_driver
    async def test_sizes(self, driver: Any, url: str) -> None:
        for nbytes in (0, 1, 70_000):
            self.seed(url, _random_bytes(nbytes))
            async with driver.open(url) as source:
                _require(source.size == nbytes, f"size is {source.size}, not {nbytes}")

    @_with_driver
    async def test_reads_fill_their_buffers(self, driver: Any, url: str) -> None:
        data = _random_bytes(_LARGE_NBYTES)
        self.seed(url, data)
        ranges = [(0, 1), (len(data) - 1, 1), (0, len(data)), (65_000, 1000), (5, 9 << 20)]
        async with driver.open(url) as source:
            for offset, nbytes in ranges:
                is_right = await _read(source, offset, nbytes) == data[offset : offset + nbytes]
                _require(is_right, f"{nbytes} bytes at {offset} were read short or wrong")

    @_with_driver
    async def test_concurrent_reads(self, driver: Any, url: str) -> None:
        data = _random_bytes(4 << 20)
        self.seed(url, data)
        offsets = random.Random(1).sample(range(3 << 20), 48)
        async with driver.open(url) as source:
            found = await run_all(_read(source, offset, 300_000) for offset in offsets)
        expected = [data[offset : offset + 300_000] for offset in offsets]
        _require(found == expected, "concurrent reads got wrong bytes")

    @_with_driver
    async def test_a_source_never_mixes_versions(self, driver: Any, url: str) -> None:
        old = _random_bytes(4 << 20)
        self.seed(url, old)
        async with driver.open(url) as source:
            await _read(source, 0, 1 << 20)
            self.seed(url, _random_bytes(len(old), seed=1))
            with suppress(SourceChangedError):
                is_old = await _read(source, 1 << 20, 3 << 20) == old[1 << 20 :]
                _require(is_old, "a source returned bytes of a version that it did not open")

    @_with_driver
    async def test_versions(self, driver: Any, url: str) -> None:
        versions = []
        for seed in (0, None, 1):  # None opens the object again without changing it
            if seed is not None:
                self.seed(url, _random_bytes(1000, seed))
            async with driver.open(url) as source:
                versions.append(source.version)
        if versions != [None] * 3:
            _require(isinstance(versions[0], str), "a version must be a string or None")
            _require(versions[0] == versions[1], "the version changed, though the object did not")
            _require(versions[1] != versions[2], "the object changed, but its version did not")

    @_with_driver
    async def test_a_cancelled_read_leaves_its_buffer_alone(self, driver: Any, url: str) -> None:
        data = _random_bytes(_LARGE_NBYTES)
        self.seed(url, data)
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
            data = _random_bytes(nbytes, seed=nbytes)
            await _write(driver, url, data, size=size)
            _require(self.stored(url) == data, f"a write of {nbytes} bytes stored something else")

    @_with_driver
    async def test_nothing_is_published_early(self, driver: Any, url: str) -> None:
        async def check_still_old() -> None:
            _require(self.stored(url) == b"old", "the object changed before its write had ended")

        self.seed(url, b"old")
        await _write(driver, url, _random_bytes(_LARGE_NBYTES), check_still_old)

    @_with_driver
    async def test_a_failed_write_changes_nothing(self, driver: Any, url: str) -> None:
        async def fail() -> None:
            raise _InterruptedError

        for before in (None, b"old"):
            if before:
                self.seed(url, before)
            with _raising(_InterruptedError, "a write whose input raises an error"):
                await _write(driver, url, _random_bytes(_LARGE_NBYTES), fail)
            self._check_untouched(url, before)

    @_with_driver
    async def test_a_cancelled_write_changes_nothing(self, driver: Any, url: str) -> None:
        async def cancel() -> None:
            writing.cancel()
            await asyncio.sleep(_TIMEOUT_SECONDS)

        self.seed(url, b"old")
        writing = asyncio.create_task(_write(driver, url, _random_bytes(_LARGE_NBYTES), cancel))
        with _raising(asyncio.CancelledError, "a cancelled write"):
            await writing
        self._check_untouched(url, b"old")

    @_with_driver
    async def test_no_overwrite_holds_in_a_race(self, driver: Any, url: str) -> None:
        async def create_first() -> None:
            self.seed(url, b"first")

        for nbytes in (_LARGE_NBYTES, 10):
            with _raising(AlreadyExistsError, "overwrite=False on an object that exists by then"):
                await _write(driver, url, _random_bytes(nbytes), create_first, overwrite=False)
            self._check_untouched(url, b"first")
        other = f"{url}-free"
        await _write(driver, other, b"new", overwrite=False)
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
                await _write(
                    driver, url, _random_bytes(nbytes), replace, if_version=await version()
                )
            self._check_untouched(url, b"newer")
            data = _random_bytes(nbytes)
            await _write(driver, url, data, if_version=await version())
            _require(self.stored(url) == data, "if_version did not replace the version given")

    @_with_driver
    async def test_racing_writers_leave_one_whole_object(self, driver: Any, url: str) -> None:
        contents = [_random_bytes(_LARGE_NBYTES, seed) for seed in range(3)]
        await run_all(_write(driver, url, data) for data in contents)
        _require(self.stored(url) in contents, "racing writes left a mixture")

    @_with_driver
    async def test_one_of_several_conditional_writers_wins(self, driver: Any, url: str) -> None:
        async def race(**condition: Any) -> None:
            barrier = asyncio.Barrier(3)  # no writer publishes until all have sent their data
            winners = []

            async def write(data: bytes) -> None:
                with suppress(AlreadyExistsError, SourceChangedError):
                    await _write(driver, url, data, barrier.wait, **condition)
                    winners.append(data)

            await run_all(write(secrets.token_bytes(10)) for _ in range(barrier.parties))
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

    @_with_driver
    async def test_sibling(self, driver: Any, url: str) -> None:
        if not hasattr(driver, "sibling"):
            raise SkipTest("the driver has no sibling")
        self.seed(url, b"content")
        with _not_raising("sibling"):
            found = driver.sibling(f"{url}-index", _name_of(url))
        await _require_content(driver, found, b"content", "sibling")

    @_with_driver
    async def test_resolve(self, driver: Any, url: str) -> None:
        if not getattr(driver, "resolve", None):
            raise SkipTest("the driver has no resolve")
        self.seed(url, b"content")
        async with driver.open(url) as source:
            with _not_raising("resolve"):
                found = driver.resolve(source, _name_of(url))
                missing = driver.resolve(source, _name_of(f"{url}-missing"))
            await _require_content(driver, found, b"content", "resolve")
            _require(found != missing, "resolve returned one URL for two names")

    @_with_driver
    async def test_list_folder(self, driver: Any, url: str) -> None:
        if not getattr(driver, "list_folder", None):
            raise SkipTest("the driver has no list_folder")
        self.seed(url, b"content")
        with _not_raising("list_folder"):
            listing = await driver.list_folder(url.rpartition("/")[0] + "/")
        if listing is None:
            raise SkipTest("the driver cannot list this folder")
        _require(_name_of(url) in listing, "list_folder left out an object")
        await _require_content(driver, listing[_name_of(url)], b"content", "list_folder")

    @_with_driver
    async def test_is_within_folder(self, driver: Any, url: str) -> None:
        if not getattr(driver, "is_within_folder", None):
            raise SkipTest("the driver has no is_within_folder")
        self.seed(url, b"content")
        with _not_raising("is_within_folder"):
            is_within = await driver.is_within_folder(url, _name_of(url))
        _require(is_within, "is_within_folder refused an ordinary object in the folder")

    @_with_driver
    async def test_attributes(self, driver: Any, url: str) -> None:
        for name in ("request_nbytes", "concurrency"):
            value = getattr(driver, name, 1)
            _require(isinstance(value, int) and value > 0, f"{name} must be a positive integer")
        for name in ("is_local", "has_folders"):
            _require(getattr(driver, name, True) in (True, False), f"{name} must be True or False")

    def _check_untouched(self, url: str, before: bytes | None) -> None:
        _require(self.stored(url) == before, "a failed or cancelled write changed the object")
        leftovers = self.leftovers(url)
        _require(not leftovers, f"a write left {leftovers} behind")
