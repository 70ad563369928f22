"""What is written once above all drivers: retries, resuming, defaults and error messages."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiotensor import _urls
from aiotensor._errors import TransportError, blaming, translating_os_errors
from aiotensor._tasks import uninterrupted
from aiotensor.drivers.contract import Driver, Source, ThreadedSource
from aiotensor.drivers.retry import retrying


@dataclass(frozen=True)
class Reader:
    """An open object, read with retries."""

    url: str
    source: Source
    retries: int

    async def read_into(
        self, buffer: memoryview, offset: int, then: Callable[[], None] | None = None
    ) -> None:
        """`then` is as in `ThreadedSource`, so may well not be called."""
        done = 0

        async def read_rest(buffer: memoryview, then: Callable[[], None] | None) -> None:
            nonlocal done
            try:
                if done >= len(buffer):
                    return
                if then and isinstance(self.source, ThreadedSource):
                    await self.source.read_into(buffer[done:], offset=offset + done, then=then)
                else:
                    await self.source.read_into(buffer[done:], offset=offset + done)
            except TransportError as error:
                done += error.nbytes_done
                raise

        with blaming(self.url):
            await retrying(partial(read_rest, buffer, then), self.retries)


class Store:
    """A driver, with everything that it may leave out filled in."""

    def __init__(self, driver: Driver, retries: int) -> None:
        self._driver = driver
        self._retries = retries
        self.request_nbytes: int = getattr(driver, "request_nbytes", 8 << 20)
        self.concurrency: int = getattr(driver, "concurrency", 16)

    @asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[Reader]:
        opened = AsyncExitStack()
        try:
            with blaming(url):
                source = await retrying(
                    lambda: opened.enter_async_context(self._driver.open(url)), self._retries
                )
            yield Reader(url, source, self._retries)
        finally:
            await uninterrupted(opened.aclose())

    def resolve(self, reader: Reader, name: str) -> str:
        """The URL of the object called `name` in the folder of an open one."""
        if resolve := getattr(self._driver, "resolve", None):
            return str(resolve(reader.source, name))
        return _urls.sibling(reader.url, name)

    async def list_folder(self, url: str) -> dict[str, str] | None:
        """The names and URLs of the objects in a folder, if the driver can list."""
        if list_folder := getattr(self._driver, "list_folder", None):
            with blaming(url):
                return dict(await retrying(lambda: list_folder(url), self._retries))
        return None

    def check_writable(self, url: str) -> None:
        if not hasattr(self._driver, "write"):
            raise ValueError(f"cannot save to {_urls.redact(url)}: its driver only reads")

    async def write(
        self,
        url: str,
        chunks: AsyncIterable[memoryview],
        *,
        size: int | None,
        overwrite: bool,
        durable: bool,
        if_version: str | None = None,
    ) -> None:
        with blaming(url), translating_os_errors():
            await self._driver.write(  # type: ignore[attr-defined]
                url, chunks, size=size, overwrite=overwrite, if_version=if_version, durable=durable
            )

    async def aclose(self) -> None:
        if aclose := getattr(self._driver, "aclose", None):
            await aclose()
