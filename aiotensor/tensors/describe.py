"""Taking a value apart into the type and the parts of a `Composite`, so that it can be saved.

This is the inverse of `aiotensor.tensors.rebuild`. docs/aiot-format.md lists each type's parts.
"""

import argparse
import pathlib
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from aiotensor.format import dtypes, plain_values


def describe(value: object) -> tuple[str, dict[Any, Any]] | None:
    """Return the type and the parts of `value`, or None if it is of no type that has parts.

    An instance of a subclass is described as its base type.
    """
    match value:
        case numpy.ndarray() | numpy.generic() | numpy.dtype():
            return _describe_numpy(value)
        case complex():
            return "complex", {"real": value.real, "imag": value.imag}
        case bytearray():
            return "bytearray", {"data": bytes(value)}
        case range():
            return "range", {"start": value.start, "stop": value.stop, "step": value.step}
        case set() | frozenset():
            kind = "set" if isinstance(value, set) else "frozenset"
            return kind, {"items": sorted(value, key=_stable_text)}
        case deque():
            return "deque", {"items": list(value), "maxlen": value.maxlen}
        case pathlib.PurePath():
            for name in plain_values.PATH_CLASSES:
                if isinstance(value, getattr(pathlib, name)):
                    return "path", {"class": name, "text": str(value)}
        case argparse.Namespace() | SimpleNamespace() if _has_more_than_vars(value):
            return None
        case argparse.Namespace():
            return "argparse.Namespace", vars(value)
        case SimpleNamespace():
            return "types.SimpleNamespace", vars(value)
        case torch.Size():
            return "torch.Size", {"items": list(value)}
        case torch.device():
            return "torch.device", {"name": str(value)}
        case torch.dtype() | torch.layout() | torch.qscheme():
            return f"torch.{type(value).__name__}", {"name": str(value).removeprefix("torch.")}
    return None


def _has_more_than_vars(namespace: object) -> bool:
    """Return True for an instance of a subclass that holds values which `vars` does not show."""
    has_filled_slots = isinstance(object.__getstate__(namespace), tuple)
    return has_filled_slots or isinstance(namespace, Mapping | list | tuple)


def _stable_text(member: object) -> str:
    """Return a sort key for a set's member. A set's own order differs between processes."""
    if isinstance(member, frozenset):
        return f"{{{sorted(map(_stable_text, member))}}}"
    if isinstance(member, tuple):
        return f"({list(map(_stable_text, member))})"
    # `repr` refuses an integer of thousands of digits.
    return f"{member:x}" if type(member) is int else repr(member)


def _describe_numpy(value: Any) -> tuple[str, dict[Any, Any]] | None:
    dtype = value if isinstance(value, numpy.dtype) else value.dtype
    description = "O" if dtype.kind == "O" else _describe_dtype(dtype)
    if isinstance(value, numpy.ma.MaskedArray):
        return None
    # Variable-width strings can have a marker for missing values, which is not stored.
    if isinstance(value, numpy.ndarray) and dtype.kind in "OT" and not hasattr(dtype, "na_object"):
        items = list(numpy.asarray(value).flat)
        return "numpy.ndarray", {"dtype": dtype.kind, "shape": value.shape, "items": items}
    if description is None:
        return None
    if isinstance(value, numpy.dtype):
        return "numpy.dtype", {"dtype": description}
    data = value.tobytes()[: value.nbytes]  # `tobytes` pads an empty string to one character
    if isinstance(value, numpy.generic):
        return "numpy.scalar", {"dtype": description, "data": data}
    return "numpy.ndarray", {"dtype": description, "shape": value.shape, "data": data}


def _describe_dtype(dtype: Any) -> Any:
    """Return the description of a dtype whose elements are only bytes, or None for any other."""
    if dtype.subdtype:
        element = _describe_dtype(dtype.base)
        return element and (element, dtype.shape)
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        formats = [_describe_dtype(field[0]) for field in fields]
        if None in formats:
            return None
        return {
            "names": list(dtype.names),
            "formats": formats,
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
        }
    if dtype.isbuiltin == 2:  # a type that another package defines
        return dtype.name if dtype.name in dtypes.NUMPY else None
    return dtype.str if dtype.kind in "biufcSUVmM" else None
