"""On whose behalf a driver is working, for those that retry and count requests themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from aiotensor.core.errors import error_context
from aiotensor.core.stats import Counters

DEFAULT_RETRIES = 5


@dataclass(frozen=True)
class Scope:
    url: str = ""
    retries: int = DEFAULT_RETRIES
    counters: Counters = field(default_factory=Counters)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with error_context(self.url):
                yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope | None] = ContextVar("aiotensor_scope", default=None)


def current() -> Scope:
    return _current.get() or Scope()


def count_request() -> None:
    current().counters.add("requests")
