"""Creating the values of Python's and NumPy's types from the parts of a `Composite`.

The parts come from a file, so every builder checks them. A builder raises one of `MALFORMED` if
they describe no value. Only the types in `BUILDERS` are ever created, whatever a file names.
"""

import argparse
import math
import os
import pathlib
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from aiotensor.format import dtypes, limits

T = TypeVar("T")
Parts: TypeAlias = Mapping[Any, Any]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, ImportError)
"""The errors by which a builder rejects its parts."""

PATH_CLASSES = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")

# A byte order, a kind and a size, as in `numpy.dtype.str`. The kind "O", a pointer, is left out.
_TYPE_STRING = re.compile(r"[<>|][biufcSUVmM]\d{1,9}(\[\d{0,9}[A-Za-z]{1,2}\])?")


def expect(kind: type[T], part: object) -> T:
    """Return `part`, or raise `TypeError` if it is not of the type `kind`."""
    if not isinstance(part, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(part).__name__}")
    return part


def counts(part: object) -> tuple[int, ...]:
    """Return `part`, after checking that it is a shape."""
    if len(expect(tuple, part)) > limits.RANK:
        raise ValueError("too many dimensions")
    if any(not 0 <= expect(int, count) <= limits.TENSOR_NBYTES for count in expect(tuple, part)):
        raise ValueError("a length is out of range")
    return expect(tuple, part)


def check_collisions(keys: Collection[object]) -> None:
    """Raise `LimitError` if so many keys have equal hashes that a dict of them would be slow."""
    if len(keys) > limits.COLLIDING_KEYS:
        collisions = len(keys) - len(set(map(hash, keys)))
        limits.check("the number of keys with equal hashes", collisions, limits.COLLIDING_KEYS)


def _set(kind: Callable[[list[Any]], object], parts: Parts) -> object:
    check_collisions(expect(list, parts["items"]))
    return kind(parts["items"])


def _namespace(kind: Callable[[], object], parts: Parts) -> object:
    namespace = kind()
    vars(namespace).update({expect(str, key): value for key, value in parts.items()})
    return namespace


def _path(parts: Parts) -> pathlib.PurePath:
    name = parts["class"]
    if name not in PATH_CLASSES:
        raise ValueError("unknown class of path")
    if name == ("PosixPath" if os.name == "nt" else "WindowsPath"):
        name = f"Pure{name}"  # pathlib refuses to create another system's concrete paths
    path: pathlib.PurePath = getattr(pathlib, name)(expect(str, parts["text"]))
    return path


def _dtype(description: Any) -> Any:
    """Return the NumPy dtype for a description. It never holds pointers to objects."""
    import numpy  # a slow import, which listing a file's tensors should not wait for

    match description:
        case str() if _TYPE_STRING.fullmatch(description):
            return numpy.dtype(description)
        case str() if description in dtypes.NUMPY and description.startswith(("bfloat", "float8")):
            import ml_dtypes

            return numpy.dtype(getattr(ml_dtypes, description))
        case (element, shape):
            return numpy.dtype((_dtype(element), counts(shape)))
        case {"names": list(names), "formats": list(formats), "offsets": list(offsets)}:
            fields: Any = {"names": names, "formats": list(map(_dtype, formats))}
            return numpy.dtype(fields | {"offsets": offsets, "itemsize": description["itemsize"]})
    raise ValueError("unknown NumPy dtype")


def _dtype_value(parts: Parts) -> Any:
    import numpy

    return numpy.dtype(object) if parts["dtype"] == "O" else _dtype(parts["dtype"])


def _array(parts: Parts) -> Any:
    import numpy

    shape = counts(parts["shape"])
    if parts["dtype"] in ("O", "T"):
        items = expect(list, parts["items"])
        if parts["dtype"] == "T":
            return numpy.array([expect(str, item) for item in items], "T").reshape(shape)
        return numpy.fromiter(items, object, len(items)).reshape(shape)
    dtype, data = _dtype(parts["dtype"]), expect(bytes, parts["data"])
    if dtype.shape or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError("the data does not fit the shape")
    if not dtype.itemsize and math.prod(shape) > 1:
        raise ValueError("the elements have no size")
    order: Any = "F" if parts.get("order") == "F" else "C"
    return numpy.ndarray(shape, dtype, bytearray(data), order=order)


def _scalar(parts: Parts) -> Any:
    array = _array({"dtype": parts["dtype"], "shape": (), "data": parts["data"]})
    if array.dtype.kind == "U":  # NumPy does not check that the code points exist
        parts["data"].decode("utf-32-be" if parts["dtype"][0] == ">" else "utf-32-le")
    return array[()]


BUILDERS: dict[str, Callable[[Parts], object]] = {
    "complex": lambda parts: complex(expect(float, parts["real"]), expect(float, parts["imag"])),
    "bytearray": lambda parts: bytearray(expect(bytes, parts["data"])),
    "range": lambda parts: range(parts["start"], parts["stop"], parts["step"]),
    "set": partial(_set, set),
    "frozenset": partial(_set, frozenset),
    "deque": lambda parts: deque(expect(list, parts["items"]), parts["maxlen"]),
    "path": _path,
    "argparse.Namespace": partial(_namespace, argparse.Namespace),
    "types.SimpleNamespace": partial(_namespace, SimpleNamespace),
    "numpy.dtype": _dtype_value,
    "numpy.ndarray": _array,
    "numpy.scalar": _scalar,
}
"""The function that creates each type. It takes the parts, which have been created already."""
