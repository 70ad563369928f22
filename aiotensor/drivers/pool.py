"""A client's drivers: one for each scheme and set of options, kept for its connections."""

import asyncio
import copy
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiotensor.core.checks import checked_count
from aiotensor.core.stats import Counters
from aiotensor.core.tasks import run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.drivers import registry
from aiotensor.drivers.scope import DEFAULT_RETRIES
from aiotensor.drivers.store import Store

_IDLE_DRIVERS = 16  # a server may pass new options, such as a token, with every call


@dataclass(eq=False)
class _Kept:
    scheme: str
    options: dict[str, Any]
    store: Store
    users: int = 0


class DriverPool:
    def __init__(self, workers: ThreadPool, counters: Counters) -> None:
        self._counters = counters
        self._workers = workers
        self._kept: list[_Kept] = []
        self._making = asyncio.Lock()

    @asynccontextmanager
    async def borrow(self, scheme: str, options: Mapping[str, Any]) -> AsyncIterator[Store]:
        # Copied, or a caller who edits its headers in place would be given the old driver.
        options = {
            name: copy.copy(value) if isinstance(value, dict | list) else value
            for name, value in options.items()
        }
        kept = self._find(scheme, options)
        if kept is None:
            async with self._making:
                kept = self._find(scheme, options) or await self._make(scheme, options)
        kept.users += 1
        self._kept.remove(kept)
        self._kept.append(kept)
        try:
            yield kept.store
        finally:
            kept.users -= 1
            idle = [other for other in self._kept if not other.users]
            if len(idle) > _IDLE_DRIVERS:
                self._kept.remove(idle[0])
                await run_shielded(idle[0].store.aclose())

    def _find(self, scheme: str, options: dict[str, Any]) -> _Kept | None:
        return next((k for k in self._kept if (k.scheme, k.options) == (scheme, options)), None)

    async def _make(self, scheme: str, options: dict[str, Any]) -> _Kept:
        made: list[_Kept] = []

        def make() -> None:
            settings = dict(options)
            retries = checked_count("retries", settings.pop("retries", DEFAULT_RETRIES), least=0)
            factory = registry.factory_for(scheme)
            try:
                driver = factory(**settings)
            except TypeError as error:
                _, is_unknown, option = str(error).partition("unexpected keyword argument ")
                if not is_unknown:
                    raise
                raise TypeError(f"{scheme}:// has no storage option {option}") from None
            store = Store(driver, retries, self._counters, is_paced="concurrency" not in settings)
            made.append(_Kept(scheme, options, store))

        try:
            await self._workers.run(make)
        finally:
            self._kept += made  # also when cancelled, so that it gets closed
        return made[0]

    async def aclose(self) -> None:
        if self._kept:
            try:
                await self._kept.pop().store.aclose()
            finally:
                await self.aclose()
