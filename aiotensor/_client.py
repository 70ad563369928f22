"""`Client`: what calls can share."""

import asyncio
import io
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, cast

from aiotensor._options import URL, AnyClient, StorageOptions
from aiotensor._stats import Stats
from aiotensor._stores import Stores
from aiotensor._tasks import uninterrupted
from aiotensor._urls import check_not_mangled, is_under, scheme_of
from aiotensor.drivers.fileobj import FileObjectDriver
from aiotensor.drivers.options import checked_count
from aiotensor.drivers.store import Store
from aiotensor.pipeline.resources import Resources

DEFAULT_MAX_INFLIGHT_BYTES = 256 << 20
_DEFAULT_CACHE_BYTES = 100 * 10**9


class Client:
    """Connections, worker threads and one memory budget, for any number of calls on one loop.

    `max_inflight_bytes` bounds the bytes on their way between stores and tensors, over all
    calls; memory is taken only as needed. `storage_options` maps URL prefixes to driver
    settings, so that one store's secrets never reach another. With `cache_dir`, what is read from
    other machines is kept there, up to `cache_bytes`, for all processes that use that folder.

        async with aiotensor.Client() as client:
            state = await aiotensor.load("model.aiot", client=client)
    """

    def __init__(
        self,
        *,
        max_inflight_bytes: int = DEFAULT_MAX_INFLIGHT_BYTES,
        storage_options: Mapping[str, Mapping[str, Any]] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._resources = Resources(checked_count("max_inflight_bytes", max_inflight_bytes))
        if cache_dir is not None:
            limit = checked_count(
                "cache_bytes", _DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
            )
            self._resources.add_cache(Path(cache_dir).expanduser().absolute(), limit)
        elif cache_bytes is not None:
            raise ValueError("cache_bytes needs cache_dir")
        self._options = _checked_by_prefix(storage_options or {})
        self._stores = Stores(self._resources.workers, self._resources.tally)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls = 0
        self._closed = self._released = False

    @property
    def stats(self) -> Stats:
        """The totals so far. May be read from any thread, and after closing."""
        return self._resources.tally.snapshot()

    async def __aenter__(self) -> Self:
        self._check_usable()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Refuse new calls. Connections and threads go now, or with the last running call."""
        self._closed = True
        await self._release_if_unused()

    async def _release_if_unused(self) -> None:
        async def release() -> None:
            async with aclosing(self._resources):
                await self._stores.aclose()

        if self._closed and not self._calls and not self._released:
            self._released = True
            await uninterrupted(release())

    def _check_usable(self) -> None:
        if self._closed:
            raise ValueError("the Client is closed")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise ValueError("the Client belongs to another event loop")

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        self._check_usable()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            await self._release_if_unused()

    def _options_for(self, url: str) -> dict[str, Any]:
        """Those of the longest prefix that covers the URL."""
        covering = [prefix for prefix in self._options if is_under(url, prefix)]
        return self._options[max(covering, key=len)] if covering else {}


def _checked_by_prefix(options: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a mapping, not {type(options).__name__}")
    for prefix, settings in options.items():
        is_prefix = isinstance(prefix, str) and (scheme_of(prefix) or os.path.isabs(prefix))
        if not is_prefix or not isinstance(settings, Mapping):
            raise ValueError(
                "a Client's storage_options are keyed by URL prefix, "
                "as in {'https://host/': {'timeout': 10}}"
            )
    return {prefix: dict(settings) for prefix, settings in options.items()}


@dataclass(frozen=True)
class Access:
    """What one call has for reaching one URL."""

    url: str
    store: Store
    resources: Resources


@asynccontextmanager
async def access(url: URL, client: AnyClient, options: StorageOptions) -> AsyncIterator[Access]:
    if not isinstance(client, Client | None):
        raise TypeError("client must be an aiotensor.Client; a sync.Client is for sync calls")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not {type(options).__name__}")
    async with AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(Client())
        await stack.enter_async_context(client._in_use())
        if isinstance(url, str | os.PathLike):
            text = os.fsdecode(url)
            if not text:
                raise ValueError("the URL is empty")
            if not scheme_of(text):
                check_not_mangled(text)
            settings = {**client._options_for(text), **(options or {})}
            borrowed = client._stores.borrow(scheme_of(text) or "file", settings)
            store = await stack.enter_async_context(borrowed)
        else:
            text = _describe_file_object(url)
            store = Store(FileObjectDriver(cast(IO[bytes], url)), 0, client._resources.tally)
            stack.push_async_callback(store.aclose)
        yield Access(text, store, client._resources)


def _describe_file_object(file: object) -> str:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file object must be opened in binary mode")
    if not hasattr(file, "read") and not hasattr(file, "write"):
        raise TypeError(
            f"a URL must be a string, a path or a binary file object, not {type(file).__name__}"
        )
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name else "<file object>"
