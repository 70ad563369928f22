"""Finds the driver for a URL scheme.

The order of precedence is `register_driver`, the built-in drivers, entry points, and fsspec.
A driver's module is imported on first use, so that an unused store costs no import time.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TypeAlias, cast

from aiotensor.core.urls import scheme_of
from aiotensor.drivers.base import Driver

Factory: TypeAlias = Callable[..., Driver]

# A string has the form "module:attribute".
_factories: dict[str, Factory | str] = {
    "file": "aiotensor.drivers.file.driver:FileDriver",
    "hf": "aiotensor.drivers.hub:HubDriver",
    "http": "aiotensor.drivers.http.driver:HttpDriver",
    "https": "aiotensor.drivers.http.driver:HttpDriver",
    "memory": "aiotensor.drivers.memory:MemoryDriver",
    "redis": "aiotensor.drivers.redis.driver:RedisDriver",
    "rediss": "aiotensor.drivers.redis.driver:RedisDriver",
    "s3": "aiotensor.drivers.s3.driver:S3Driver",
}


def register_driver(scheme: str, factory: Callable[..., Driver]) -> None:
    """Register the driver for a URL scheme, for the whole process.

    The driver replaces any other for that scheme, including a built-in driver. A `Client` that
    has already created a driver for the scheme and options continues to use it.

    Args:
        scheme: The part of a URL before `://`, such as `"gs"`. Case is ignored.
        factory: A callable that returns a `Driver`, usually the driver's class. It is called as
            `factory(**storage_options)`, without the `retries` option, once for each `Client`
            and set of options. It runs in a worker thread, so it may block.

    Raises:
        ValueError: `scheme` is not a valid URL scheme.
        TypeError: `factory` is not callable.

    Example:
        ```python
        aiotensor.register_driver("bytes", BytesDriver)  # see `Driver`
        state = await aiotensor.load("bytes://model.aiot")
        ```
    """
    if not isinstance(scheme, str) or scheme_of(f"{scheme}://") != scheme.lower():
        raise ValueError(f"{scheme!r} is not a URL scheme; give one such as 'gs'")
    if not callable(factory):
        raise TypeError(f"factory must be callable, not {type(factory).__name__}")
    _factories[scheme.lower()] = factory


def factory_for(scheme: str) -> Factory:
    """Return the factory for a scheme. This may import a module, so call it in a worker."""
    factory = _factories.get(scheme) or _from_entry_point(scheme) or _from_fsspec(scheme)
    if factory is None:
        raise ValueError(
            f"no driver for {scheme}:// URLs; there are drivers for {sorted(_factories)} and for "
            "the schemes of fsspec, and aiotensor.register_driver adds more"
        )
    return _import_factory(factory) if isinstance(factory, str) else factory


def _import_factory(name: str) -> Factory:
    module, _, attribute = name.partition(":")
    return cast(Factory, getattr(import_module(module), attribute))


def _from_entry_point(scheme: str) -> Factory | None:
    from importlib.metadata import entry_points

    for entry_point in entry_points(group="aiotensor.drivers", name=scheme):
        return cast(Factory, entry_point.load())
    return None


def _from_fsspec(scheme: str) -> Factory | None:
    if not find_spec("fsspec"):
        return None
    from aiotensor.drivers import fsspec_bridge

    return fsspec_bridge.FsspecDriver if fsspec_bridge.has_scheme(scheme) else None
