"""Takes torchao's quantized weights apart for a save, and puts them together after a load.

`aiotensor.format.torchao` describes how the parts are stored. Only the classes on torchao's own
list for safetensors are written or created. torchao is imported when such a weight is first seen.
Everything here runs in a worker.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from aiotensor.core.errors import FormatError
from aiotensor.core.warnings import warn
from aiotensor.format import torchao
from aiotensor.format.composite import Composite
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.pipeline.selection import Catalog
from aiotensor.tensors import ops

# JSON turns a tuple into a list, and torchao then refuses to copy the weight into its original.
# This member of a description, which torchao's reader ignores, lists the attributes to turn back.
_TUPLES_KEY = "_tuples"


class QuantizedEntry(TensorEntry, frozen=True, eq=False, gc=False, kw_only=True):
    """A quantized weight in a tree. Its dtype and shape are those that the weight stands for."""

    description: str
    parts: dict[str, TensorEntry]
    settings: dict[str, Any]
    """The class and the attributes, including those that the description leaves to defaults."""


def _convention() -> ModuleType:
    return import_module("torchao.prototype.safetensors.safetensors_utils")


def is_quantized(value: object) -> bool:
    """Return True if `value` is of one of the tensor classes that torchao can flatten."""
    kind = type(value)
    if not isinstance(value, torch.Tensor) or not kind.__module__.startswith("torchao."):
        return False
    return _convention().ALLOWED_CLASSES.get(kind.__name__) is kind


def _describe(weight: torch.Tensor) -> str:
    """Return the JSON that, with the parts, is enough to create `weight` again."""
    encoder = _convention().TensorSubclassAttributeJSONEncoder()
    described = encoder.default(weight)
    if tuples := [name for name in described["_data"] if type(getattr(weight, name)) is tuple]:
        described[_TUPLES_KEY] = tuples
    return str(encoder.encode(described))


def take_apart(weight: Any, name: str) -> tuple[str, dict[str, torch.Tensor]]:
    """Return the description and the parts of a weight. Raises if it could not be loaded again."""
    try:
        description = _describe(weight)
        parts = {part: getattr(weight, part) for part in weight.__tensor_flatten__()[0]}
        _create(description, parts)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name!r} is a {type(weight).__name__} that torchao cannot flatten: {error}"
        ) from None
    return description, parts


def assemble(name: str, description: str, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Create the weight that a file describes."""
    try:
        return _create(description, parts)
    except Exception as error:  # torchao's constructors check their arguments in many ways
        raise FormatError(
            f"torchao cannot create the quantized weight {name!r}: {str(error)[:300]!r}"
        ) from None


def _create(description: str, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    convention = _convention()
    described = json.loads(description, object_hook=_checked_dtype)
    if described["_type"] not in convention.ALLOWED_TENSORS_SUBCLASSES:
        raise ValueError(f"{described['_type']} is not on its list of tensor classes")
    attributes = described["_data"] | dict(parts)
    weight: torch.Tensor = convention.object_from_dict(described | {"_data": attributes})
    for name in attributes.keys() & set(described.get(_TUPLES_KEY, ())) - parts.keys():
        setattr(weight, name, tuple(getattr(weight, name)))
    return weight


def _checked_dtype(members: dict[str, Any]) -> dict[str, Any]:
    """Refuse a dtype that is not one, because torchao would take any attribute of `torch`."""
    is_dtype = members.get("_type") == "torch.dtype"
    if is_dtype and not isinstance(vars(torch).get(members["_data"]), torch.dtype):
        raise ValueError(f"{members['_data']} is not a dtype")
    return members


def why_not_copyable(name: str, entry: TensorEntry, live: torch.Tensor) -> str | None:
    """Say why torchao would refuse to copy a stored weight into a module's, or return None."""
    stored = entry.settings if isinstance(entry, QuantizedEntry) else None
    if not is_quantized(live):
        if stored is None or ops.why_unsupported(live):
            return None
        return (
            f"{name!r} is quantized ({stored['class']}) only in the checkpoint; quantize the "
            "module first, or create it under empty_weights"
        )
    wanted = _settings(live)
    if stored is None:
        return (
            f"{name!r} is quantized ({wanted['class']}) only in the module; quantize after loading"
        )
    for key, value in wanted.items():
        if stored.get(key) != value:
            return (
                f"{name!r} is quantized with {key} {stored.get(key)!r:.200} in the checkpoint, "
                f"{value!r:.200} in the module"
            )
    return None


def _settings(weight: torch.Tensor) -> dict[str, Any]:
    described = json.loads(_describe(weight))
    parts = sorted(described["_tensor_data_names"])
    return {"class": described["_type"], "parts": parts, **described["_data"]}


def conform(loaded: Any, live: object) -> None:
    """Give `loaded` tuples where `live` has them. torchao's own files do not say where that is."""
    if is_quantized(live) and type(loaded) is type(live):
        for name, value in vars(live).items():
            if type(value) is tuple and type(getattr(loaded, name, None)) is list:
                setattr(loaded, name, tuple(getattr(loaded, name)))


def group_parts(catalog: Catalog) -> Catalog:
    """Return the catalog with one `QuantizedEntry` in place of the parts of each weight."""
    if not catalog.has_torchao_parts:
        return catalog
    try:
        _convention()
        return catalog.with_tree(_group_under(catalog.tree, "", {}))
    except (ImportError, FormatError) as error:
        warn(
            f"the checkpoint's quantized weights are left as their parts ({error}); install a "
            "release of torchao that can create them, or pass flat=True to ask for the parts"
        )
        return catalog


def _group_under(node: Tree, prefix: str, seen: dict[object, QuantizedEntry]) -> Tree:
    if isinstance(node, Composite) and node.has_tensors:
        return type(node).of(node.type, _group_under(node.parts, prefix, seen))
    if type(node) in (list, tuple):
        return type(node)(_group_under(item, f"{prefix}{i}.", seen) for i, item in enumerate(node))
    if type(node) not in (dict, OrderedDict):
        return node
    weights = torchao.find_weights(node)
    weight_names = {key: name for name, weight in weights.items() for key in weight.keys.values()}
    grouped = type(node)()
    if isinstance(node, OrderedDict):
        vars(grouped).update(vars(node))  # keeps the `_metadata` attribute of a state dict
    for key, child in node.items():
        name = weight_names.get(key)
        if name is None:
            grouped[key] = _group_under(child, f"{prefix}{key}.", seen)
        elif name not in grouped:
            description, keys = weights[name]
            parts = {part: node[keys[part]] for part in sorted(keys)}
            identity = (description, *parts.values())  # tied weights stay one entry
            if identity not in seen:
                seen[identity] = _quantized_entry(f"{prefix}{name}", description, parts)
            grouped[name] = seen[identity]
    return grouped


def _quantized_entry(name: str, description: str, parts: dict[str, TensorEntry]) -> QuantizedEntry:
    # Creating the weight without data tells its shape, and finds a bad description before a read.
    empty_parts = {
        part: torch.empty(entry.shape, dtype=ops.torch_dtype(entry.dtype), device="meta")
        for part, entry in parts.items()
    }
    weight = assemble(name, description, empty_parts)
    return QuantizedEntry(
        ops.dtype_name(weight.dtype),
        tuple(weight.shape),
        sum(entry.nbytes for entry in parts.values()),
        is_meta=any(entry.is_meta for entry in parts.values()),
        description=description,
        parts=parts,
        settings=_settings(weight),
    )
