"""The clients, which hold what calls can share, and the steps from a URL to an open checkpoint.

`Client` serves async calls, and `BlockingClient` wraps one for blocking calls. Every public call
reaches its store through `locate`. Calls that read tensors use `open_session`, which builds on it.
"""

from __future__ import annotations

import asyncio
import io
import os
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeAlias, cast

from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.blocking_loop import BlockingLoop, Job
from aiotensor.core.sizes import Size, checked_size
from aiotensor.core.stats import Stats
from aiotensor.core.stray_errors import translate_stray_errors
from aiotensor.core.tasks import run_shielded
from aiotensor.core.urls import check_url, is_under, redact, scheme_of
from aiotensor.drivers.fileobj import FileObjectDriver
from aiotensor.drivers.pool import DriverPool
from aiotensor.drivers.store import Store
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open import open_checkpoint
from aiotensor.pipeline.open_options import OpenOptions
from aiotensor.pipeline.resources import Location, Resources
from aiotensor.pipeline.selection import Catalog
from aiotensor.pipeline.wanted import Wanted

DEFAULT_MAX_INFLIGHT_BYTES = 256 << 20
_DEFAULT_CACHE_BYTES = 100 * 10**9


class Client:
    """Connections, worker threads and one memory budget, shared by any number of calls.

    Pass a client as the `client` option of a call. A call without one creates its own. Close the
    client when it is no longer needed, or use it as a context manager. An async client belongs to
    the first event loop that uses it.

    Args:
        max_inflight_bytes: The budget: how many bytes may be in staging buffers between
            stores and tensors, over all calls. Memory is allocated only when it is needed.
            The tensors themselves do not count. Pass a number, or a size such as "1GB" or
            "64MiB". The default is 256 MiB.
        storage_options: Settings for stores by URL prefix, such as
            `{"https://host/": {"timeout": 10}}`, so that one store's secrets never reach
            another. The longest matching prefix applies. A call's own settings override it.
        cache_dir: A local folder in which to keep what is read from other machines. All
            processes that use the folder share its contents. By default, nothing is cached.
        cache_bytes: The size limit of `cache_dir`, as a number or a size. The default is "100GB".

    Raises:
        TypeError, ValueError: An argument is wrong.

    Example:
        async with aiotensor.Client(max_inflight_bytes=64 << 20) as client:
            await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot", client=client)
            state = await aiotensor.load("model.aiot", client=client)
        print(client.stats.bytes_read)
    """

    def __init__(
        self,
        *,
        max_inflight_bytes: Size = DEFAULT_MAX_INFLIGHT_BYTES,
        storage_options: Mapping[str, Mapping[str, Any]] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: Size | None = None,
    ) -> None:
        self._resources = Resources(checked_size("max_inflight_bytes", max_inflight_bytes))
        if cache_dir is not None:
            limit = checked_size(
                "cache_bytes", _DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
            )
            self._resources.add_cache(Path(cache_dir).expanduser().absolute(), limit)
        elif cache_bytes is not None:
            raise ValueError("cache_bytes needs cache_dir")
        self._options_by_prefix = _checked_options_by_prefix(storage_options or {})
        self._stores = DriverPool(self._resources.workers, self._resources.counters)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._active_calls = 0
        self._closed = self._released = False

    @property
    def stats(self) -> Stats:
        """A snapshot of the client's totals. It can be read from any thread, and after closing."""
        return self._resources.counters.snapshot()

    async def __aenter__(self) -> Self:
        self._check_usable()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the client, so that it refuses new calls.

        Calls that are running can finish. The connections and threads are released when the last
        of them ends, or at once if there are none.
        """
        self._closed = True
        await self._release_if_unused()

    async def _release_if_unused(self) -> None:
        async def release() -> None:
            async with aclosing(self._resources):
                await self._stores.aclose()

        if self._closed and not self._active_calls and not self._released:
            self._released = True
            await run_shielded(release())

    def _check_usable(self) -> None:
        """Raise if the client is closed or on the wrong loop. The first use binds it to a loop."""
        if self._closed:
            raise ValueError("the Client is closed")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise ValueError("the Client belongs to another event loop")

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        """Count a running call, which keeps the resources alive even if the client is closed."""
        self._check_usable()
        self._active_calls += 1
        try:
            yield
        finally:
            self._active_calls -= 1
            await self._release_if_unused()

    def _options_for(self, url: str) -> dict[str, Any]:
        """Return the storage options of the longest prefix that covers the URL."""
        covering = [prefix for prefix in self._options_by_prefix if is_under(url, prefix)]
        return self._options_by_prefix[max(covering, key=len)] if covering else {}


class _LoopAndClient(NamedTuple):
    loop: BlockingLoop
    client: Client
    closing: Job[None]
    """Closes the client, and the loop once it is idle. It is submitted by `close`."""


def _close_without_waiting(by_process: dict[int, _LoopAndClient]) -> None:
    if running := by_process.get(os.getpid()):
        running.closing.submit()


class BlockingClient:
    """The implementation of `aiotensor.sync.Client`: a `Client` on a loop thread of its own.

    It is defined here because `distributed`, which is below `sync`, accepts it too.

    A fork does not copy threads, so each process creates its own loop thread and `Client` on first
    use. A child never closes the pair that it inherited, whose connections belong to the parent.
    """

    def __init__(
        self,
        *,
        max_inflight_bytes: Size = DEFAULT_MAX_INFLIGHT_BYTES,
        storage_options: Mapping[str, Mapping[str, Any]] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: Size | None = None,
    ) -> None:
        self._new_client = partial(
            Client,
            max_inflight_bytes=max_inflight_bytes,
            storage_options=storage_options,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
        )
        # This client never runs a call. Creating it validates the arguments, and it supplies the
        # empty statistics until the first call.
        self._idle_client = self._new_client()
        self._by_process: dict[int, _LoopAndClient] = {}
        self._closed = False
        # Ctrl-C can land before the first line of `__exit__` or `close`.
        self._finalizer = weakref.finalize(self, _close_without_waiting, self._by_process)
        self._finalizer.atexit = False  # an exit handler may still use the client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def stats(self) -> Stats:
        """A snapshot of the client's totals in this process. It can be read after closing."""
        running = self._by_process.get(os.getpid())
        return (running.client if running else self._idle_client).stats

    def _loop_and_client(self) -> _LoopAndClient:
        """Return this process's pair. There is no lock, which Ctrl-C or a fork could leave held."""
        if os.getpid() not in self._by_process:  # a pair that loses the race has acquired nothing
            loop, client = BlockingLoop(), self._new_client()
            closing = Job(loop, client.aclose, closes_loop=True)
            self._by_process.setdefault(os.getpid(), _LoopAndClient(loop, client, closing))
        if self._closed:  # checked last, so that `close` sees every pair that is used
            raise ValueError("the Client is closed")
        return self._by_process[os.getpid()]

    def close(self) -> None:
        """Close the client, so that it refuses new calls.

        Calls that are running can finish. The connections and threads are released when the last
        of them ends, or at once if there are none.
        """
        try:
            self._close()
        except BaseException:  # closing is the clean-up, so Ctrl-C does not cancel it
            self._close()
            raise

    def _close(self) -> None:
        self._closed = True
        if running := self._by_process.get(os.getpid()):
            running.closing.submit()
            running.closing.wait()
            if running.closing.was_started:  # otherwise the loop never ran, and holds nothing
                running.closing.take_result()
        self._finalizer.detach()


AnyClient: TypeAlias = Client | BlockingClient | None


def _checked_options_by_prefix(
    options: Mapping[str, Mapping[str, Any]],
) -> dict[str, dict[str, Any]]:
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
    """Find the store for `url`, and keep it and the client in use for the length of the block.

    Without a client, this creates one and closes it afterwards.
    """
    if not isinstance(client, Client | None):
        raise TypeError("client must be an aiotensor.Client; a sync.Client is for sync calls")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a mapping, not {type(options).__name__}")
    async with AsyncExitStack() as stack:
        if isinstance(url, str | os.PathLike):
            stack.enter_context(translate_stray_errors(os.fsdecode(url)))
        client = client or await stack.enter_async_context(Client())
        await stack.enter_async_context(client._in_use())
        if isinstance(url, str | os.PathLike):
            url_text = os.fsdecode(url)
            check_url(url_text)
            settings = {**client._options_for(url_text), **(options or {})}
            borrowed = client._stores.borrow(scheme_of(url_text) or "file", settings)
            store = await stack.enter_async_context(borrowed)
        else:
            url_text = _describe_file_object(url)
            store = Store(FileObjectDriver(cast(IO[bytes], url)), 0, client._resources.counters)
            stack.push_async_callback(store.aclose)
        yield Location(url_text, store, client._resources)


@asynccontextmanager
async def open_session(
    url: URL,
    options: OpenOptions,
    client: AnyClient,
    storage_options: StorageOptions,
    wanted: Wanted | None = None,
) -> AsyncIterator[ReadSession]:
    """Open the checkpoint at `url`. Every call that reads tensors starts here.

    A call that knows which tensors it will read passes `wanted`, so that fewer shards are opened.
    """
    async with (
        locate(url, client, storage_options) as location,
        open_checkpoint(location, options, wanted) as opened,
    ):
        resources = location.resources
        build = partial(Catalog.of, opened.manifest, options.root, options.u16_as_bfloat16)
        walks_tree = options.root or options.u16_as_bfloat16
        catalog = await resources.workers.run(build) if walks_tree else build()
        async with aclosing(ReadSession(opened, catalog, resources, options)) as session:
            yield session


def describe_url(url: URL) -> str:
    """Return the name of a URL, a path or a file object for a message."""
    is_path = isinstance(url, str | os.PathLike)
    return redact(os.fsdecode(url) if is_path else _describe_file_object(url))  # type: ignore[arg-type]


def _describe_file_object(file: object) -> str:
    """Check that `file` is a binary file object, and return a name for it to use in messages."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file object must be opened in binary mode")
    if not hasattr(file, "read") and not hasattr(file, "write"):
        raise TypeError(
            f"a URL must be a string, a path or a binary file object, not {type(file).__name__}"
        )
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name else "<file object>"
