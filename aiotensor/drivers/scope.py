"""Tells a driver which operation it is working for.

Some drivers retry and count requests themselves. They need the URL, retry limit and counters of
the current operation, which are not arguments of a driver's methods. `Store` therefore puts them
in a context variable around every open, read, write, listing and deletion.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from aiotensor.core.errors import error_context
from aiotensor.core.stats import Counters


@dataclass(frozen=True)
class Scope:
    """The URL, retry limit and counters of one operation on a store, such as a read."""

    url: str = ""
    retries: int | None = None
    """The storage option `retries`. None if it is not set: `retrying` then sets the limits."""
    counters: Counters = field(default_factory=Counters)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the current scope, and make errors raised inside it name its URL."""
        token = _current.set(self)
        try:
            with error_context(self.url):
                yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope | None] = ContextVar("aiotensor_scope", default=None)


def current() -> Scope:
    """Return the current scope, or a default one if the driver was called directly."""
    return _current.get() or Scope()


def count_request() -> None:
    """Count one request to the store. For drivers that set `counts_requests`."""
    current().counters.add("requests")
