"""Sizes in bytes as people write them, such as "5GB", for the options and the command line."""

import re
from typing import TypeAlias

from aiotensor.core.checks import checked_count

Size: TypeAlias = int | str
"""A number of bytes, or text that `parse_size` understands."""

_SIZE = re.compile(r"(\d+)(?:\.(\d+))? *(?:([KMGT])(I?))?B?")
_UNITS = ("B", "kB", "MB", "GB", "TB")


def parse_size(text: str) -> int | None:
    """Return the bytes in 500MB (powers of 1000) or 2GiB (powers of 1024), or None for no size."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        return None
    whole, decimals, prefix, is_binary = match.groups("")
    power = "KMGT".index(prefix) + 1 if prefix else 0
    unit: int = (1024 if is_binary else 1000) ** power
    divisor: int = 10 ** len(decimals)
    return int(whole + decimals) * unit // divisor  # with floats, 4.1GB would be a byte short


def checked_size(name: str, size: Size, *, minimum: int = 1) -> int:
    """Return the option `name` as a number of bytes, if it is a size of at least `minimum`."""
    expected = f"{name} must be an integer, or a size such as '500MB' or '2GiB'"
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f"{expected}, not {type(size).__name__}")
    nbytes = parse_size(size) if isinstance(size, str) else size
    if nbytes is None:
        raise ValueError(expected)
    return checked_count(name, nbytes, minimum=minimum)


def format_size(nbytes: float) -> str:
    """Format a size with three significant digits, such as "12.6 MB"."""
    rounded = float(f"{nbytes:.3g}")  # round first, so that 999,999 is 1 MB and not 1e+03 kB
    power = min(len(_UNITS) - 1, (len(str(int(rounded))) - 1) // 3)
    return f"{rounded / 1000**power:.3g} {_UNITS[power]}"
