"""Which driver serves which scheme. A driver's module is imported on first use."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TypeAlias, cast

from aiotensor.core.urls import scheme_of
from aiotensor.drivers.base import Driver

Factory: TypeAlias = Callable[..., Driver]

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
    """Serve `scheme://` URLs with `factory(**storage_options)`, in place of any other driver.

    The factory runs in a worker thread, once per `Client` and set of options.
    """
    if not isinstance(scheme, str) or scheme_of(f"{scheme}://") != scheme.lower():
        raise ValueError(f"{scheme!r} is not a URL scheme; give one such as 'gs'")
    if not callable(factory):
        raise TypeError(f"factory must be callable, not {type(factory).__name__}")
    _factories[scheme.lower()] = factory


def factory_for(scheme: str) -> Factory:
    """May import a module, so belongs in a worker thread."""
    factory = _factories.get(scheme) or _from_entry_point(scheme) or _from_fsspec(scheme)
    if factory is None:
        raise ValueError(
            f"no driver for {scheme}:// URLs; there are drivers for {sorted(_factories)} and for "
            "the schemes of fsspec, and aiotensor.register_driver adds more"
        )
    return _imported(factory) if isinstance(factory, str) else factory


def _imported(name: str) -> Factory:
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

    return fsspec_bridge.FsspecDriver if fsspec_bridge.knows(scheme) else None
