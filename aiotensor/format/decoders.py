"""Stored forms that are not plain little-endian elements. Each gives a writable buffer."""

from functools import partial
from typing import Any

from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Decoder


def from_big_endian(dtype: str, nbytes: int) -> Decoder | None:
    width = ITEMSIZE[dtype] // (2 if dtype.startswith("complex") else 1)
    return Decoder(partial(_swapped, width), nbytes) if width > 1 else None


def _swapped(width: int, data: memoryview) -> Any:
    import numpy  # only here, as listing a file has to start quickly

    return numpy.frombuffer(data, f"u{width}", len(data) // width).byteswap()


def from_wide_bools(count: int) -> Decoder:
    return Decoder(_narrowed, count)


def _narrowed(data: memoryview) -> Any:
    import numpy

    return (numpy.frombuffer(data, "u4") != 0).view("u1")
