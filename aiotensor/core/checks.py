"""Validation of numeric and boolean options, shared by the drivers and the public calls.

A wrong type raises `TypeError` and a wrong value raises `ValueError`. Messages name the option.
"""

import math

DEFAULT_TIMEOUT = 30.0
"""The default of the network drivers' `timeout` option, in seconds."""


def checked_seconds(name: str, seconds: float) -> float:
    """Return the option `name` as a float, if it is a positive and finite number."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(seconds).__name__}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {seconds}")
    return float(seconds)


def checked_count(name: str, value: int, *, minimum: int = 1) -> int:
    """Return the option `name`, if it is an integer (not a bool) of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return value


def check_flags(**flags: object) -> None:
    """Raise unless every keyword argument is exactly True or False."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
