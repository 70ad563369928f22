"""The wrapper through which the higher layers use a driver.

`Store` and `Reader` implement what every driver would otherwise repeat: retrying, resuming a
partial read, defaults for optional members, statistics, and naming the URL in errors.
"""

import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from aiotensor.core import urls
from aiotensor.core.errors import (
    AccessError,
    AlreadyExistsError,
    FormatError,
    NotFoundError,
    SourceChangedError,
    TransportError,
    error_context,
    translate_os_errors,
)
from aiotensor.core.stats import Counters
from aiotensor.core.tasks import OwnTaskContext, run_shielded
from aiotensor.drivers import base
from aiotensor.drivers.base import (
    BufferingDriver,
    Buffers,
    Driver,
    DriverAttributes,
    EntryListingDriver,
    PrefixListingDriver,
    ScanningDriver,
    Source,
    StagingDriver,
    StatDriver,
    SupportsDelete,
    SupportsWrite,
    ThreadedSource,
)
from aiotensor.drivers.commit import Commit, State
from aiotensor.drivers.records import ObjectRecords, RecordKeepingDriver, Records
from aiotensor.drivers.retry import retrying
from aiotensor.drivers.scope import Scope

T = TypeVar("T")


@dataclass(frozen=True)
class Reader:
    """An open object whose reads are retried, timed and counted."""

    url: str
    source: Source
    store: "Store"
    context: OwnTaskContext[Source] | None = None
    """The `open` of a third-party driver, which may end before the reader is done with it."""

    async def read_into(
        self, buffer: memoryview, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        """Fill `buffer` from `offset`. A retry resumes after the bytes that already arrived.

        `on_filled` is passed on only to a `ThreadedSource`, which may call it in the thread that
        filled the buffer. It may never be called, so the caller must check whether it ran.
        """
        nbytes_done = 0

        async def read_rest(buffer: memoryview, on_filled: Callable[[], None] | None) -> None:
            nonlocal nbytes_done
            if nbytes_done >= len(buffer):
                return
            if self.context and not self.context.is_open:
                raise TransportError("the driver has closed the object")
            rest, rest_offset = buffer[nbytes_done:], offset + nbytes_done
            try:
                if on_filled and isinstance(self.source, ThreadedSource):
                    await self.source.read_into(rest, offset=rest_offset, on_filled=on_filled)
                else:
                    await self.source.read_into(rest, offset=rest_offset)
            except TransportError as error:
                nbytes_done += error.nbytes_done
                raise
            finally:
                # A traceback keeps the local variables of a third-party driver alive. Releasing
                # the view stops those variables from keeping the tensor alive too.
                with suppress(BufferError):
                    rest.release()

        if buffer:
            await self._fetch(partial(read_rest, buffer, on_filled), len(buffer))

    async def _fetch(self, attempt: Callable[[], Awaitable[None]], nbytes: int) -> None:
        with self.store.counters.timing("fetch"):
            await self.store.request(self.url, attempt)
        self.store.counters.add("bytes_read", nbytes)


class Store:
    """A driver, with retries and with a default for every optional member that it lacks.

    `DriverAttributes` describes the attributes that are copied from the driver.
    """

    def __init__(self, driver: Driver, retries: int | None, counters: Counters) -> None:
        self._driver = driver
        self._is_built_in = type(driver).__module__.startswith("aiotensor.")
        self._retries = retries
        self.counters = counters
        attributes = DriverAttributes.of(driver)
        self.request_nbytes = attributes.request_nbytes
        self.concurrency = attributes.concurrency
        self.has_folders = attributes.has_folders
        self.is_local = attributes.is_local
        self.fences_commits = attributes.fences_commits
        self._takes_lists = attributes.takes_lists
        self._requests_per_call = 0 if attributes.counts_requests else 1

    async def request(self, url: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Await `attempt()`, a call to the driver, with retries. Errors will name `url`."""
        with Scope(url, self._retries, self.counters).entered():
            return await retrying(partial(self._count_and_call, attempt))

    def _count_and_call(self, attempt: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self.counters.add("requests", self._requests_per_call)
        return attempt()

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[Reader]:
        """Open an object. It is closed on exit, even if the caller is cancelled.

        Any task may close it. A third-party driver may need its `open` to be exited in the task
        that entered it, so that gets a task of its own.
        """
        cleanup = AsyncExitStack()

        async def open_once() -> Reader:
            opening = self._driver.open(url)
            context = None if self._is_built_in else OwnTaskContext(opening)
            return Reader(url, await cleanup.enter_async_context(context or opening), self, context)

        try:
            yield await self.request(url, open_once)
        finally:
            with error_context(url), translate_os_errors():
                await run_shielded(cleanup.aclose())

    async def stat(self, url: str) -> tuple[int, str | None]:
        """Return the size and the version of an object, or raise `NotFoundError`."""
        if isinstance(self._driver, StatDriver):
            return await self.request(url, partial(self._driver.stat, url))
        async with self.open(url) as reader:
            return reader.source.size, reader.source.version

    async def exists(self, url: str) -> bool:
        """Return whether there is an object at exactly this URL."""
        with suppress(NotFoundError):
            await self.stat(url)
            return True
        return False

    def sibling(self, url: str, name: str) -> str:
        """Return the URL of the object called `name` in the same folder as `url`."""
        if base.supports_sibling(self._driver):
            return str(self._driver.sibling(url, name))
        return urls.sibling(url, name)

    def resolve(self, reader: Reader, name: str) -> str:
        """Return the URL of `name` beside an open object, in the same version of the folder.

        If the driver cannot pin a folder, the result is the same as that of `sibling`.
        """
        if base.supports_resolve(self._driver):
            return str(self._driver.resolve(reader.source, name))
        return self.sibling(reader.url, name)

    async def check_within_folder(self, reader: Reader, name: str) -> None:
        """Raise `FormatError` if `name` is a link that leads out of the open object's folder.

        Raw data files need this check. They have no header to validate, so a link could pass off
        any file on the machine as tensor data.
        """
        if not base.supports_link_check(self._driver):
            return
        if not await self._driver.is_within_folder(reader.url, name):
            raise FormatError(f"the file {name!r} is a link that leads out of the folder")

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """Return `{name: URL}` for the objects in a folder, or None if it cannot be listed."""
        if base.supports_list_folder(self._driver):
            return await self.request(url, partial(self._driver.list_folder, url))
        return None

    async def list_entries(self, url: str, limit: int) -> list[str] | None:
        """Return the names in a folder, with its subfolders if the store shows them.

        The listing may stop after `limit` names. It is None if the folder cannot be listed.
        """
        if isinstance(self._driver, EntryListingDriver):
            return await self.request(url, partial(self._driver.list_entries, url, limit))
        listing = await self.list_folder(url)
        return None if listing is None else list(listing)

    async def all_names(self, folder_url: str) -> list[str] | None:
        """Return the names in a folder however long that takes, or None if it cannot be listed."""
        if isinstance(self._driver, ScanningDriver):
            return await self.request(folder_url, partial(self._driver.scan_folder, folder_url))
        listing = await self.list_folder(folder_url)
        return None if listing is None else list(listing)

    async def names_beside(self, url: str, prefix: str) -> list[str]:
        """Return the names in the folder of `url` that start with `prefix`, if it can be listed."""
        folder = self.sibling(url, "")
        if isinstance(self._driver, PrefixListingDriver):
            listing = await self.request(url, partial(self._driver.list_prefix, folder, prefix))
        else:
            listing = await self.list_folder(folder)
        return [name for name in listing or () if name.startswith(prefix)]

    def records(self, url: str, name: str) -> Records | None:
        """Return the records of the saves to `name` beside `url`, if the store can keep any."""
        if isinstance(self._driver, RecordKeepingDriver):
            return self._driver.records(self.sibling(url, name), partial(self.request, url))
        if self.has_folders and self.can_delete and base.supports_list_folder(self._driver):
            return ObjectRecords(self, url, name)
        return None

    async def remove_unfinished(self, url: str, dead_urls: Sequence[str]) -> None:
        """Remove the temporary files and uploads that ended writers have left beside `url`."""
        if isinstance(self._driver, StagingDriver):
            with suppress(AccessError):
                await self.request(url, partial(self._driver.remove_unfinished, url, dead_urls))

    async def remove_unpublished(self, dead_urls: Sequence[str]) -> None:
        """Like `remove_unfinished`, for URLs without an object, and also for data that expires."""
        await self.remove_unfinished(dead_urls[0], dead_urls)
        if isinstance(self._driver, ScanningDriver):
            with suppress(AccessError):
                for url in dead_urls:
                    await self.request(url, partial(self._driver.remove_unpublished, url))

    def check_writable(self, url: str) -> None:
        if not base.supports_write(self._driver):
            raise ValueError(f"cannot save to {urls.redact(url)}: its driver only reads")

    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        """Return how much memory the driver will hold while it writes `size` bytes."""
        if isinstance(self._driver, BufferingDriver):
            return self._driver.write_buffer_nbytes(size, allowed_nbytes)
        return 0

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[Buffers],
        *,
        size: int | None,
        overwrite: bool,
        durable: bool,
        if_version: str | None = None,
        buffer_nbytes: int = 0,
        commit: Commit | None = None,
    ) -> None:
        """Write an object, without retries. Call `check_writable` first.

        `buffer_nbytes` is the result of `write_buffer_nbytes`, and `commit` receives the state in
        which the write ends. `SupportsWrite.write` describes the other arguments.
        """
        commit = commit or Commit(url)
        write = cast(SupportsWrite, self._driver).write
        if buffer_nbytes and isinstance(self._driver, BufferingDriver):
            write = partial(self._driver.write, buffer_nbytes=buffer_nbytes)
        self.counters.add("requests", self._requests_per_call)
        scope = Scope(url, self._retries, self.counters)
        try:
            with scope.entered(), commit.entered(), translate_os_errors():
                async with aclosing(self._measured(chunks, size, commit)) as measured:
                    await write(
                        url,
                        measured,
                        size=size,
                        overwrite=overwrite,
                        if_version=if_version,
                        durable=durable,
                    )
        except (AlreadyExistsError, SourceChangedError):  # by the contract, these are refusals
            if not commit.is_tracked:
                commit.state = State.NOT_SENT
            raise
        commit.state = State.COMMITTED

    async def _measured(
        self, chunks: AsyncIterable[Buffers], size: int | None, commit: Commit
    ) -> AsyncGenerator[Any]:
        """Yield the buffers, and record their size and how long the driver takes over them."""
        remaining = size or 0
        async for chunk in chunks:
            start, buffers = time.perf_counter(), base.as_list(chunk)
            remaining -= sum(map(len, buffers))
            # A store that knows the size may publish without waiting for the end of the chunks.
            if remaining <= 0 and not commit.is_tracked:
                commit.state = State.UNKNOWN
            if self._takes_lists:
                yield buffers
            else:
                for buffer in buffers:
                    yield buffer
            self.counters.add_seconds("write", time.perf_counter() - start)
            self.counters.add("bytes_written", sum(map(len, buffers)))

    @property
    def can_delete(self) -> bool:
        return base.supports_delete(self._driver)

    async def delete(self, url: str) -> None:
        """Remove an object. Check `can_delete` first."""
        await self.request(url, partial(cast(SupportsDelete, self._driver).delete, url))

    async def aclose(self) -> None:
        if base.supports_close(self._driver):
            await self._driver.aclose()
