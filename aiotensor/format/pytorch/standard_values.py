"""Recognizing the plain values of Python and torch in the description of a pickle."""

import pathlib
from typing import Any

from aiotensor.format import dtypes, plain_values
from aiotensor.format.plain_values import expect
from aiotensor.format.pytorch.pickles import Call

NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")

_QUANTIZED_DTYPES = ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")
_QSCHEMES = (
    "per_tensor_affine",
    "per_tensor_symmetric",
    "per_channel_affine",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)
CONSTANTS = {
    **{f"torch.{name}": "torch.dtype" for name in (*dtypes.ITEMSIZE, *_QUANTIZED_DTYPES)},
    **{f"torch.{name}": "torch.qscheme" for name in _QSCHEMES},
}
"""The type of each of torch's values that is pickled as only its name."""

_MAX_PATH_CHARS = 1 << 16


def describe(name: str, call: Call) -> tuple[str, dict[Any, Any]] | None:
    """Return the type and the unconverted parts of a `Composite`, or None for any other call."""
    module, _, short_name = name.rpartition(".")
    match name, call.arguments:
        case "builtins.complex", (float(real), float(imag)):
            return "complex", {"real": real, "imag": imag}
        case "builtins.bytearray", ():
            return "bytearray", {"data": b""}
        case ("builtins.bytearray", (data,)) | ("builtins.bytearray", (str(data), "latin-1")):
            return "bytearray", {"data": data}
        case "builtins.range" | "builtins.xrange", (int(start), int(stop), int(step)):
            return "range", {"start": start, "stop": stop, "step": step}
        case "builtins.set" | "builtins.frozenset", ():
            return short_name, {"items": call.items}
        case "builtins.set" | "builtins.frozenset", (list(items),):
            return short_name, {"items": items}
        case "collections.deque", ():
            return "deque", {"items": call.items, "maxlen": None}
        case "collections.deque", (list(initial) | tuple(initial), maxlen):
            return "deque", {"items": [*initial, *call.items], "maxlen": maxlen}
        case "torch.Size", (tuple(items) | list(items),):
            return "torch.Size", {"items": list(items)}
        case "torch.device", (str(kind),):
            return "torch.device", {"name": kind}
        case "torch.device", (str(kind), int(index)):
            return "torch.device", {"name": f"{kind[:100]}:{index}"}
        case "torch.serialization._get_layout", (str(layout),):
            return "torch.layout", {"name": layout[:100].removeprefix("torch.")}
    if name in NAMESPACES and not call.arguments:
        return name, call.state.attributes() if call.state is not None else {}
    if module in ("pathlib", "pathlib._local") and short_name in plain_values.PATH_CLASSES:
        if sum(len(expect(str, part)) + 1 for part in call.arguments) > _MAX_PATH_CHARS:
            raise ValueError
        pure = pathlib.PureWindowsPath if "Windows" in short_name else pathlib.PurePosixPath
        return "path", {"class": short_name, "text": str(pure(*call.arguments))}
    return None
