"""On whose behalf a driver is working, for those that retry and count requests themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from aiotensor._errors import blaming
from aiotensor._stats import Tally

DEFAULT_RETRIES = 5


@dataclass(frozen=True)
class Scope:
    url: str = ""
    retries: int = DEFAULT_RETRIES
    tally: Tally = field(default_factory=Tally)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with blaming(self.url):
                yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope | None] = ContextVar("aiotensor_scope", default=None)


def current() -> Scope:
    return _current.get() or Scope()


def count_request() -> None:
    current().tally.add("requests")
