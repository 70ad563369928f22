"""`Client`: what calls can share."""

import asyncio
import io
import os
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import IO, Any, Self, TypeAlias, cast

from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.checks import checked_count
from aiotensor.core.loop_thread import LoopThread
from aiotensor.core.stats import Stats
from aiotensor.core.tasks import run_shielded
from aiotensor.core.urls import check_not_mangled, is_under, scheme_of
from aiotensor.drivers.fileobj import FileObjectDriver
from aiotensor.drivers.pool import DriverPool
from aiotensor.drivers.store import Store
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open import OpenOptions, open_checkpoint
from aiotensor.pipeline.resources import Location, Resources
from aiotensor.pipeline.selection import Catalog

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
        self._stores = DriverPool(self._resources.workers, self._resources.counters)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls = 0
        self._closed = self._released = False

    @property
    def stats(self) -> Stats:
        """The totals so far. May be read from any thread, and after closing."""
        return self._resources.counters.snapshot()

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
            await run_shielded(release())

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


class BlockingClient:
    """`aiotensor.Client` for blocking calls, from any number of threads.

    In a forked child it starts afresh, with its own connections and budget.
    """

    def __init__(
        self,
        *,
        max_inflight_bytes: int = DEFAULT_MAX_INFLIGHT_BYTES,
        storage_options: Mapping[str, Mapping[str, Any]] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self._new_client = partial(
            Client,
            max_inflight_bytes=max_inflight_bytes,
            storage_options=storage_options,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
        )
        self._unused = self._new_client()  # checks the arguments now
        self._locks: dict[int, threading.Lock] = {}
        self._by_process: dict[int, tuple[LoopThread, Client]] = {}
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def stats(self) -> Stats:
        running = self._by_process.get(os.getpid())
        return (running[1] if running else self._unused).stats

    def _lock(self) -> threading.Lock:
        # One for each process, as a fork may have copied a lock while it was held.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _borrow(self) -> tuple[LoopThread, Client]:
        with self._lock():
            if self._closed:
                raise ValueError("the Client is closed")
            if os.getpid() not in self._by_process:
                self._by_process[os.getpid()] = (LoopThread(), self._new_client())
            loop, client = self._by_process[os.getpid()]
            return loop.share(), client

    def close(self) -> None:
        """Refuse new calls. Connections and threads go now, or with the last running call."""
        with self._lock():
            was_closed, self._closed = self._closed, True
            running = None if was_closed else self._by_process.get(os.getpid())
        if running:
            with closing(running[0]) as loop:
                loop.run(running[1].aclose)


AnyClient: TypeAlias = Client | BlockingClient | None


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


@asynccontextmanager
async def locate(url: URL, client: AnyClient, options: StorageOptions) -> AsyncIterator[Location]:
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
            store = Store(FileObjectDriver(cast(IO[bytes], url)), 0, client._resources.counters)
            stack.push_async_callback(store.aclose)
        yield Location(text, store, client._resources)


@asynccontextmanager
async def open_session(
    url: URL, options: OpenOptions, client: AnyClient, storage_options: StorageOptions
) -> AsyncIterator[ReadSession]:
    """Open the checkpoint at `url`. Every call that reads tensors starts here."""
    async with (
        locate(url, client, storage_options) as location,
        open_checkpoint(location, options) as opened,
    ):
        resources = location.resources
        catalog = await resources.workers.run(
            Catalog, opened.manifest.tree, options.root, options.u16_as_bfloat16
        )
        async with aclosing(
            ReadSession(opened, catalog, resources, bool(options.verify))
        ) as session:
            yield session


def _describe_file_object(file: object) -> str:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file object must be opened in binary mode")
    if not hasattr(file, "read") and not hasattr(file, "write"):
        raise TypeError(
            f"a URL must be a string, a path or a binary file object, not {type(file).__name__}"
        )
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name else "<file object>"
