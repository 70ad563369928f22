"""The tests that every driver must pass.

Each test runs its own event loop, so the suite needs no pytest plugin for asyncio.
"""

import asyncio
import random
import secrets
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar
from unittest import SkipTest

from aiotensor.core.errors import (
    AlreadyExistsError,
    NotFoundError,
    SourceChangedError,
)
from aiotensor.core.tasks import cancel_and_wait, run_all
from aiotensor.testing._helpers import (
    name_of,
    not_raising,
    raising,
    random_bytes,
    read_range,
    require,
    require_content,
    write_object,
)

Suite = TypeVar("Suite", bound="DriverConformance")

_LARGE_NBYTES = (20 << 20) + 3  # large enough that most stores split the upload
_TIMEOUT_SECONDS = 120  # for each test


class _InterruptedError(Exception):
    """Raised by the input of a write, to make the write fail after it has sent its data."""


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
        with raising(NotFoundError, "opening a missing object"):
            async with driver.open(url):
                pass

    @_with_driver
    async def test_sizes(self, driver: Any, url: str) -> None:
        for nbytes in (0, 1, 70_000):
            self.seed(url, random_bytes(nbytes))
            async with driver.open(url) as source:
                require(source.size == nbytes, f"size is {source.size}, not {nbytes}")

    @_with_driver
    async def test_reads_fill_their_buffers(self, driver: Any, url: str) -> None:
        data = random_bytes(_LARGE_NBYTES)
        self.seed(url, data)
        ranges = [(0, 1), (len(data) - 1, 1), (0, len(data)), (65_000, 1000), (5, 9 << 20)]
        async with driver.open(url) as source:
            for offset, nbytes in ranges:
                is_right = (
                    await read_range(source, offset, nbytes) == data[offset : offset + nbytes]
                )
                require(is_right, f"{nbytes} bytes at {offset} were read short or wrong")

    @_with_driver
    async def test_concurrent_reads(self, driver: Any, url: str) -> None:
        data = random_bytes(4 << 20)
        self.seed(url, data)
        offsets = random.Random(1).sample(range(3 << 20), 48)
        async with driver.open(url) as source:
            found = await run_all(read_range(source, offset, 300_000) for offset in offsets)
        expected = [data[offset : offset + 300_000] for offset in offsets]
        require(found == expected, "concurrent reads got wrong bytes")

    @_with_driver
    async def test_a_source_never_mixes_versions(self, driver: Any, url: str) -> None:
        old = random_bytes(4 << 20)
        self.seed(url, old)
        async with driver.open(url) as source:
            await read_range(source, 0, 1 << 20)
            self.seed(url, random_bytes(len(old), seed=1))
            with suppress(SourceChangedError):
                is_old = await read_range(source, 1 << 20, 3 << 20) == old[1 << 20 :]
                require(is_old, "a source returned bytes of a version that it did not open")

    @_with_driver
    async def test_versions(self, driver: Any, url: str) -> None:
        versions = []
        for seed in (0, None, 1):  # None opens the object again without changing it
            if seed is not None:
                self.seed(url, random_bytes(1000, seed))
            async with driver.open(url) as source:
                versions.append(source.version)
        if versions != [None] * 3:
            require(isinstance(versions[0], str), "a version must be a string or None")
            require(versions[0] == versions[1], "the version changed, though the object did not")
            require(versions[1] != versions[2], "the object changed, but its version did not")

    @_with_driver
    async def test_a_cancelled_read_leaves_its_buffer_alone(self, driver: Any, url: str) -> None:
        data = random_bytes(_LARGE_NBYTES)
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
                require(memory == zeros, "the buffer was written to after the read had ended")
            is_right = await read_range(source, 100_000, 100_000) == data[100_000:200_000]
            require(is_right, "a read after a cancelled one got wrong bytes")

    @_with_driver
    async def test_writes(self, driver: Any, url: str) -> None:
        for nbytes, size in [(_LARGE_NBYTES, None), (0, 0), (_LARGE_NBYTES, _LARGE_NBYTES), (1, 1)]:
            data = random_bytes(nbytes, seed=nbytes)
            await write_object(driver, url, data, size=size)
            require(self.stored(url) == data, f"a write of {nbytes} bytes stored something else")

    @_with_driver
    async def test_nothing_is_published_early(self, driver: Any, url: str) -> None:
        async def check_still_old() -> None:
            require(self.stored(url) == b"old", "the object changed before its write had ended")

        self.seed(url, b"old")
        await write_object(driver, url, random_bytes(_LARGE_NBYTES), check_still_old)

    @_with_driver
    async def test_a_failed_write_changes_nothing(self, driver: Any, url: str) -> None:
        async def fail() -> None:
            raise _InterruptedError

        for before in (None, b"old"):
            if before:
                self.seed(url, before)
            with raising(_InterruptedError, "a write whose input raises an error"):
                await write_object(driver, url, random_bytes(_LARGE_NBYTES), fail)
            self._check_untouched(url, before)

    @_with_driver
    async def test_a_cancelled_write_changes_nothing(self, driver: Any, url: str) -> None:
        async def cancel() -> None:
            writing.cancel()
            await asyncio.sleep(_TIMEOUT_SECONDS)

        self.seed(url, b"old")
        writing = asyncio.create_task(
            write_object(driver, url, random_bytes(_LARGE_NBYTES), cancel)
        )
        with raising(asyncio.CancelledError, "a cancelled write"):
            await writing
        self._check_untouched(url, b"old")

    @_with_driver
    async def test_no_overwrite_holds_in_a_race(self, driver: Any, url: str) -> None:
        async def create_first() -> None:
            self.seed(url, b"first")

        for nbytes in (_LARGE_NBYTES, 10):
            with raising(AlreadyExistsError, "overwrite=False on an object that exists by then"):
                await write_object(driver, url, random_bytes(nbytes), create_first, overwrite=False)
            self._check_untouched(url, b"first")
        other = f"{url}-free"
        await write_object(driver, other, b"new", overwrite=False)
        require(self.stored(other) == b"new", "overwrite=False did not write a new object")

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
            with raising(SourceChangedError, "if_version on an object that was replaced"):
                await write_object(
                    driver, url, random_bytes(nbytes), replace, if_version=await version()
                )
            self._check_untouched(url, b"newer")
            data = random_bytes(nbytes)
            await write_object(driver, url, data, if_version=await version())
            require(self.stored(url) == data, "if_version did not replace the version given")

    @_with_driver
    async def test_racing_writers_leave_one_whole_object(self, driver: Any, url: str) -> None:
        contents = [random_bytes(_LARGE_NBYTES, seed) for seed in range(3)]
        await run_all(write_object(driver, url, data) for data in contents)
        require(self.stored(url) in contents, "racing writes left a mixture")

    @_with_driver
    async def test_one_of_several_conditional_writers_wins(self, driver: Any, url: str) -> None:
        async def race(**condition: Any) -> None:
            barrier = asyncio.Barrier(3)  # no writer publishes until all have sent their data
            winners = []

            async def write(data: bytes) -> None:
                with suppress(AlreadyExistsError, SourceChangedError):
                    await write_object(driver, url, data, barrier.wait, **condition)
                    winners.append(data)

            await run_all(write(secrets.token_bytes(10)) for _ in range(barrier.parties))
            require(winners == [self.stored(url)], f"{len(winners)} writers met one condition")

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
        require(self.stored(url) is None, "the object is still there")
        with raising(NotFoundError, "opening a deleted object"):
            async with driver.open(url):
                pass
        with raising(NotFoundError, "deleting a missing object"):
            await driver.delete(url)

    @_with_driver
    async def test_sibling(self, driver: Any, url: str) -> None:
        if not hasattr(driver, "sibling"):
            raise SkipTest("the driver has no sibling")
        self.seed(url, b"content")
        with not_raising("sibling"):
            found = driver.sibling(f"{url}-index", name_of(url))
        await require_content(driver, found, b"content", "sibling")

    @_with_driver
    async def test_resolve(self, driver: Any, url: str) -> None:
        if not getattr(driver, "resolve", None):
            raise SkipTest("the driver has no resolve")
        self.seed(url, b"content")
        async with driver.open(url) as source:
            with not_raising("resolve"):
                found = driver.resolve(source, name_of(url))
                missing = driver.resolve(source, name_of(f"{url}-missing"))
            await require_content(driver, found, b"content", "resolve")
            require(found != missing, "resolve returned one URL for two names")

    @_with_driver
    async def test_list_folder(self, driver: Any, url: str) -> None:
        if not getattr(driver, "list_folder", None):
            raise SkipTest("the driver has no list_folder")
        self.seed(url, b"content")
        with not_raising("list_folder"):
            listing = await driver.list_folder(url.rpartition("/")[0] + "/")
        if listing is None:
            raise SkipTest("the driver cannot list this folder")
        require(name_of(url) in listing, "list_folder left out an object")
        await require_content(driver, listing[name_of(url)], b"content", "list_folder")

    @_with_driver
    async def test_list_folder_shows_changes_at_once(self, driver: Any, url: str) -> None:
        """`list_checkpoints` and `CheckpointManager` take a listing for the truth."""
        folder, name = url.rpartition("/")[0] + "/", name_of(url)
        self.seed(f"{url}-first", b"content")
        if not getattr(driver, "list_folder", None) or await driver.list_folder(folder) is None:
            raise SkipTest("the driver cannot list this folder")
        self.seed(url, b"content")
        require(name in await driver.list_folder(folder), "list_folder left out a new object")
        if hasattr(driver, "delete"):
            await driver.delete(url)
            listing = await driver.list_folder(folder)
            require(name not in listing, "list_folder shows a deleted object")
            require(f"{name}-first" in listing, "delete removed an object with a longer name")

    @_with_driver
    async def test_is_within_folder(self, driver: Any, url: str) -> None:
        if not getattr(driver, "is_within_folder", None):
            raise SkipTest("the driver has no is_within_folder")
        self.seed(url, b"content")
        with not_raising("is_within_folder"):
            is_within = await driver.is_within_folder(url, name_of(url))
        require(is_within, "is_within_folder refused an ordinary object in the folder")

    @_with_driver
    async def test_attributes(self, driver: Any, url: str) -> None:
        for name in ("request_nbytes", "concurrency"):
            value = getattr(driver, name, 1)
            require(isinstance(value, int) and value > 0, f"{name} must be a positive integer")
        for name in ("is_local", "has_folders"):
            require(getattr(driver, name, True) in (True, False), f"{name} must be True or False")

    def _check_untouched(self, url: str, before: bytes | None) -> None:
        require(self.stored(url) == before, "a failed or cancelled write changed the object")
        leftovers = self.leftovers(url)
        require(not leftovers, f"a write left {leftovers} behind")
