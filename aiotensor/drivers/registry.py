"""Which driver serves which scheme. A driver's module is imported on first use."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TypeAlias, cast

from aiotensor._urls import scheme_of
from aiotensor.drivers.contract import Driver

Factory: TypeAlias = Callable[..., Driver]

_factories: dict[str, Factory | str] = {
    "file": "aiotensor.drivers.file:FileDriver",
    "http": "aiotensor.drivers.http.driver:HttpDriver",
    "https": "aiotensor.drivers.http.driver:HttpDriver",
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
    if scheme not in _factories:
        raise ValueError(
            f"no driver for {scheme}:// URLs; there are drivers for {sorted(_factories)}, "
            "and aiotensor.register_driver adds more"
        )
    factory = _factories[scheme]
    return cast(Factory, resolve_name(factory)) if isinstance(factory, str) else factory
