"""Keeps a client's drivers alive between calls, so that their connections are reused."""

import asyncio
import copy
import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiotensor.core.checks import checked_count
from aiotensor.core.stats import Counters
from aiotensor.core.tasks import run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers import registry
from aiotensor.drivers.store import Store

# A server may pass new options, such as a token, with every call. Without a limit, the pool would
# then grow forever.
_MAX_IDLE_DRIVERS = 16


@dataclass(eq=False)
class _PoolEntry:
    scheme: str
    options: dict[str, Any]
    store: Store
    borrowers: int = 0


class DriverPool:
    """One driver, wrapped in a `Store`, for each combination of scheme and storage options."""

    def __init__(self, workers: ThreadPool, counters: Counters) -> None:
        self._counters = counters
        self._workers = workers
        self._entries: list[_PoolEntry] = []  # the least recently borrowed comes first
        self._creation_lock = asyncio.Lock()

    @asynccontextmanager
    async def borrow(self, scheme: str, options: Mapping[str, Any]) -> AsyncIterator[Store]:
        """Yield the store for a scheme and options, creating its driver if necessary.

        Concurrent calls share one store. On exit, if too many drivers are idle, the least
        recently borrowed of them is closed.
        """
        # Without these copies, a caller who edits its headers in place would also edit the entry's
        # options, and would keep getting the driver that has the old headers.
        options = {
            name: copy.copy(value) if isinstance(value, dict | list) else value
            for name, value in options.items()
        }
        entry = self._find(scheme, options)
        if entry is None:
            async with self._creation_lock:
                entry = self._find(scheme, options) or await self._add(scheme, options)
        entry.borrowers += 1
        self._entries.remove(entry)
        self._entries.append(entry)
        try:
            yield entry.store
        finally:
            entry.borrowers -= 1
            idle = [other for other in self._entries if not other.borrowers]
            if len(idle) > _MAX_IDLE_DRIVERS:
                self._entries.remove(idle[0])
                await run_shielded(idle[0].store.aclose())

    def _find(self, scheme: str, options: dict[str, Any]) -> _PoolEntry | None:
        for entry in self._entries:
            if entry.scheme == scheme and entry.options == options:
                return entry
        return None

    async def _add(self, scheme: str, options: dict[str, Any]) -> _PoolEntry:
        # The worker reports through a list, because cancellation would discard a return value.
        # The new driver must join the pool even then, so that `aclose` closes it.
        created: list[_PoolEntry] = []

        def create() -> None:
            created.append(_PoolEntry(scheme, options, self._create_store(scheme, options)))

        try:
            await self._workers.run(create)
        finally:
            self._entries += created
        return created[0]

    def _create_store(self, scheme: str, options: dict[str, Any]) -> Store:
        """Call the driver's factory. This may block, so it runs in a worker."""
        arguments = dict(options)
        retries = arguments.pop("retries", None)
        if retries is not None:
            retries = checked_count("retries", retries, minimum=0)
        factory = registry.factory_for(scheme)
        try:
            driver = factory(**arguments)
        except TypeError as error:
            unknown = re.search(
                r"unexpected keyword argument '(.*?)'(?:$|\. Did)", str(error), re.DOTALL
            )
            if unknown:
                name = unknown[1]
            elif arguments and "takes no arguments" in str(error):  # a class without __init__
                name = next(iter(arguments))
            else:
                raise
            valid = ", ".join(sorted({"retries", *_option_names(factory)}))
            # A name that is not a word may be a whole "name=secret".
            shown = repr(name) if re.fullmatch(r"[\w-]{1,64}", name) else "of that name"
            raise TypeError(
                f"{scheme}:// has no storage option {shown}; its options are {valid}"
            ) from None
        return Store(driver, retries, self._counters)

    async def aclose(self) -> None:
        """Close every driver, even if closing one of them raises."""
        if self._entries:
            try:
                await self._entries.pop().store.aclose()
            finally:
                await self.aclose()


def _option_names(factory: Callable[..., object]) -> list[str]:
    """Return the keywords that a driver's factory takes.

    A built-in driver that passes its other keywords on names their taker in `forwards_options_to`.
    """
    names = [
        name
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    taker = getattr(factory, "forwards_options_to", None)
    return names + _option_names(taker) if taker else names
