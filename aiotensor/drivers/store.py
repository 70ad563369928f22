"""What is written once above all drivers: retries, resuming, defaults, counts and messages."""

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
from typing import TypeVar

from aiotensor.core import urls
from aiotensor.core.errors import FormatError, TransportError, translate_os_errors
from aiotensor.core.stats import Counters
from aiotensor.core.tasks import run_shielded
from aiotensor.drivers.base import (
    BufferingDriver,
    Driver,
    Source,
    Step,
    SteppingSource,
    ThreadedSource,
)
from aiotensor.drivers.retry import retrying
from aiotensor.drivers.scope import Scope

T = TypeVar("T")


@dataclass(frozen=True)
class Reader:
    """An open object, read with retries."""

    url: str
    source: Source
    store: "Store"

    async def read_into(
        self, buffer: memoryview, offset: int, on_filled: Callable[[], None] | None = None
    ) -> None:
        """`on_filled` is as in `ThreadedSource`, so may well not be called."""
        done = 0

        async def read_rest(buffer: memoryview, on_filled: Callable[[], None] | None) -> None:
            nonlocal done
            if done >= len(buffer):
                return
            rest = buffer[done:]
            try:
                if on_filled and isinstance(self.source, ThreadedSource):
                    await self.source.read_into(rest, offset=offset + done, on_filled=on_filled)
                else:
                    await self.source.read_into(rest, offset=offset + done)
            except TransportError as error:
                done += error.nbytes_done
                raise
            finally:
                # A third-party driver's frame keeps its locals in a traceback. Releasing the
                # view stops that frame from keeping the tensor alive.
                with suppress(BufferError):
                    rest.release()

        if buffer:
            await self._fetch(partial(read_rest, buffer, on_filled), len(buffer))

    async def read_in_steps(self, steps: Sequence[Step]) -> None:
        assert isinstance(self.source, SteppingSource)
        read = partial(self.source.read_in_steps, steps)
        await self._fetch(read, sum(len(step.buffer) for step in steps))

    async def _fetch(self, attempt: Callable[[], Awaitable[None]], nbytes: int) -> None:
        with self.store.counters.timing("fetch"):
            await self.store.request(self.url, attempt)
        self.store.counters.add("bytes_read", nbytes)


class Store:
    """A driver, with everything that it may leave out filled in."""

    def __init__(
        self, driver: Driver, retries: int, counters: Counters, is_paced: bool = True
    ) -> None:
        self._driver = driver
        self._retries = retries
        self.counters = counters
        self.request_nbytes: int = getattr(driver, "request_nbytes", 8 << 20)
        self.concurrency: int = getattr(driver, "concurrency", 16)
        self.has_folders: bool = getattr(driver, "has_folders", True)
        self.is_local: bool = getattr(driver, "is_local", False)
        self.is_paced = is_paced and not self.is_local
        self._requests_per_call = 0 if getattr(driver, "counts_requests", False) else 1

    async def request(self, url: str, attempt: Callable[[], Awaitable[T]]) -> T:
        with Scope(url, self._retries, self.counters).entered():
            return await retrying(partial(self._counted, attempt))

    def _counted(self, attempt: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self.counters.add("requests", self._requests_per_call)
        return attempt()

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[Reader]:
        opened = AsyncExitStack()
        try:
            source = await self.request(
                url, lambda: opened.enter_async_context(self._driver.open(url))
            )
            yield Reader(url, source, self)
        finally:
            await run_shielded(opened.aclose())

    def sibling(self, url: str, name: str) -> str:
        """The URL of the object called `name` in the same folder."""
        return str(getattr(self._driver, "sibling", urls.sibling)(url, name))

    def resolve(self, reader: Reader, name: str) -> str:
        """As `sibling`, at the version of the folder that the open object is from."""
        if resolve := getattr(self._driver, "resolve", None):
            return str(resolve(reader.source, name))
        return self.sibling(reader.url, name)

    async def check_within_folder(self, reader: Reader, name: str) -> None:
        """For a file whose bytes are taken as they come, so that any file at all would do."""
        is_within = getattr(self._driver, "is_within_folder", None)
        if is_within and not await is_within(reader.url, name):
            raise FormatError(f"the file {name!r} is a link that leads out of the folder")

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """The names and URLs of the objects in a folder, if the driver can list it."""
        if list_folder := getattr(self._driver, "list_folder", None):
            return await self.request(url, lambda: list_folder(url))  # type: ignore[no-any-return]
        return None

    def check_writable(self, url: str) -> None:
        if not hasattr(self._driver, "write"):
            raise ValueError(f"cannot save to {urls.redact(url)}: its driver only reads")

    def write_buffer_nbytes(self, size: int | None, allowed_nbytes: int) -> int:
        """The memory that the driver will hold during a write."""
        if isinstance(self._driver, BufferingDriver):
            return self._driver.write_buffer_nbytes(size, allowed_nbytes)
        return 0

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        size: int | None,
        overwrite: bool,
        durable: bool,
        if_version: str | None = None,
        buffer_nbytes: int = 0,
    ) -> None:
        write = partial(self._driver.write, size=size, overwrite=overwrite)  # type: ignore[attr-defined]
        if buffer_nbytes:
            write = partial(write, buffer_nbytes=buffer_nbytes)
        self.counters.add("requests", self._requests_per_call)
        with Scope(url, self._retries, self.counters).entered(), translate_os_errors():
            async with aclosing(self._measured(chunks)) as measured:
                await write(url, measured, if_version=if_version, durable=durable)

    async def _measured(self, chunks: AsyncIterable[memoryview]) -> AsyncGenerator[memoryview]:
        async for chunk in chunks:
            start = time.perf_counter()
            yield chunk
            self.counters.add_seconds("write", time.perf_counter() - start)
            self.counters.add("bytes_written", len(chunk))

    @property
    def can_delete(self) -> bool:
        return hasattr(self._driver, "delete")

    async def delete(self, url: str) -> None:
        await self.request(url, lambda: self._driver.delete(url))  # type: ignore[attr-defined]

    async def aclose(self) -> None:
        if aclose := getattr(self._driver, "aclose", None):
            await aclose()
