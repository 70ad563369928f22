"""Recognizing NumPy's arrays, scalars and dtypes in the description of a pickle."""

from typing import Any

from aiotensor.format import limits
from aiotensor.format.pytorch.pickles import Call, Global


def describe(name: str, call: Call) -> tuple[str, dict[Any, Any]] | None:
    """Return the type and the unconverted parts of a `Composite`, or None if it is not NumPy's."""
    match name.replace("numpy._core", "numpy.core"), call.arguments, call.state:
        case "numpy.dtype", _, _:
            return "numpy.dtype", {"dtype": _dtype(call)}
        case "numpy.core.multiarray.scalar", (dtype, data), _:
            return "numpy.scalar", {"dtype": _dtype(dtype), "data": data}
        case "numpy.core.multiarray._reconstruct", _, (*_, shape, dtype, is_fortran, data):
            return _array(_dtype(dtype), shape, data, "F" if is_fortran else "C")
        case "numpy.core.numeric._frombuffer", (data, dtype, shape, "C" | "F" as order), _:
            return _array(_dtype(dtype), shape, data, order)
    return None


def _array(dtype: Any, shape: Any, data: Any, order: str) -> tuple[str, dict[Any, Any]]:
    parts = {"dtype": dtype, "shape": shape}
    if dtype in ("O", "T"):  # the items are in row-major order, whatever the array's order was
        return "numpy.ndarray", parts | {"items": data}
    return "numpy.ndarray", parts | {"data": data} | ({"order": "F"} if order == "F" else {})


def _dtype(node: Any, fields_seen: list[None] | None = None) -> Any:
    """Return the description of a dtype, as in docs/aiot-format.md, or raise `ValueError`."""
    # Fields can share a dtype at every level, so their number is counted across all levels.
    fields_seen = [] if fields_seen is None else fields_seen
    fields_seen.append(None)
    if len(fields_seen) > limits.DTYPE_FIELDS:
        raise ValueError
    match node:
        case Call(Global("numpy._core._internal._convert_to_stringdtype_kwargs"), (_,)):
            return "T"
        case Call(Global("numpy.dtype"), (Global(name), *_)) if name.startswith("ml_dtypes."):
            return name.removeprefix("ml_dtypes.")
        case Call(Global("numpy.dtype"), _, (_, _, (element, shape), *_)):
            return _dtype(element, fields_seen), shape
        case Call(Global("numpy.dtype"), _, (_, _, None, tuple(names), Call() as fields, size, *_)):
            if fields.arguments or len(fields.items) > 4 * len(names):  # a title is a second key
                raise ValueError
            if len(names) > limits.DTYPE_FIELDS:
                raise ValueError
            by_name = fields.attributes()
            return {
                "names": list(names),
                "formats": [_field_dtype(by_name[name][0], fields_seen) for name in names],
                "offsets": [by_name[name][1] for name in names],
                "itemsize": size,
            }
        case Call(Global("numpy.dtype"), (str(code), *_), (_, str(order), *rest)):
            if len(code) + len(order) > 20:
                raise ValueError
            if code.startswith("O"):
                return "O"
            return order + code + (_time_unit(rest[-1]) if code[0] in "mM" else "")
    raise ValueError


def _field_dtype(node: Any, fields_seen: list[None]) -> Any:
    description = _dtype(node, fields_seen)
    if description in ("O", "T"):
        raise ValueError
    return description


def _time_unit(metadata: Any) -> str:
    """Return the suffix of a datetime's type string, such as "[ns]"."""
    unit, count = metadata[1][:2]
    if isinstance(unit, Call):  # protocols 0 to 2 store bytes as a call that encodes text
        unit = unit.arguments[0]
    unit = unit.decode() if isinstance(unit, bytes) else unit
    if type(count) is not int or not isinstance(unit, str) or len(unit) > 10:
        raise ValueError
    return "" if unit == "generic" else f"[{count}{unit}]"
