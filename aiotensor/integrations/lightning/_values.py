"""The values in Lightning's checkpoints that aiotensor does not store by itself.

Enums, OmegaConf containers and `AttributeDict` are saved as dicts with the key `_TAG`. In a file
from `torch.save` they are placeholders. `decode` restores both forms. It imports no module that a
file names, and the only class of the file's choice that it calls is an enum.
"""

import copy
import importlib
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from lightning.fabric.utilities.data import AttributeDict

from aiotensor import Placeholder

_TAG = "__aiotensor_type__"
_DICT_CONFIG = "omegaconf.dictconfig.DictConfig"
_LIST_CONFIG = "omegaconf.listconfig.ListConfig"


class UnknownObjectError(Exception):
    """A stored object that cannot be created. The message is the name of its class."""


def encode(value: Any) -> Any:
    """Return a tree that `aiotensor.save` can store. It shares its tensors with `value`."""
    if isinstance(value, Enum):
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        if _imported_enum(name) is not type(value):
            raise TypeError(f"the enum {name} cannot be stored: define it outside any function")
        return {_TAG: "enum", "class": name, "value": encode(value.value)}
    if isinstance(value, AttributeDict):
        return {_TAG: "AttributeDict", "value": encode(dict(value))}
    if omegaconf := sys.modules.get("omegaconf"):
        if value is omegaconf.DictConfig:  # Lightning stores the type of the hyperparameters
            return {_TAG: "DictConfig class"}
        if isinstance(value, omegaconf.Container):
            # An interpolation may refer to a parent config, which is not saved.
            try:
                content = omegaconf.OmegaConf.to_container(value, resolve=True)
            except omegaconf.errors.OmegaConfBaseException:
                content = omegaconf.OmegaConf.to_container(value)
            return {_TAG: "OmegaConf", "value": encode(content)}
    return _map_children(encode, value)


def is_encoded(value: Mapping[Any, Any]) -> bool:
    """Return True if `encode` made this dict out of an object of another type."""
    return _TAG in value


def snapshot(tree: Any) -> Any:
    """Copy the result of `encode` to host memory. Tied tensors stay tied."""
    copies: dict[object, torch.Tensor] = {}

    def copy_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_meta:
                return value
            view = _identify_view(value)
            if view not in copies:
                copies[view] = value.detach().to("cpu", copy=True)
            return copies[view]
        if isinstance(value, numpy.ndarray | bytearray):
            return copy.deepcopy(value)
        return _map_children(copy_value, value)

    try:
        return copy_value(tree)
    finally:
        copies.clear()  # `copy_value` refers to itself, so only the collector would free them


def decode(value: Any) -> Any:
    """Undo `encode`, and replace placeholders. Raises `UnknownObjectError`."""
    if isinstance(value, Placeholder):
        return _decode_placeholder(value)
    if isinstance(value, dict):
        match value.get(_TAG):
            case None if any(_holds_placeholder(key) for key in value):
                return {decode(key): decode(child) for key, child in value.items()}
            case None:
                pass
            case "enum":
                return _enum_member(value["class"], decode(value["value"]))
            case "AttributeDict":
                return AttributeDict(decode(value["value"]))
            case "DictConfig class":
                return _import_omegaconf().DictConfig
            case "OmegaConf":
                return _create_config(decode(value["value"]))
            case tag:
                raise UnknownObjectError(tag)
    if isinstance(value, numpy.ndarray) and value.dtype == object:
        return numpy.frompyfunc(decode, 1, 1)(value)
    return _map_children(decode, value)


def _map_children(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a new container with `function` applied to each child, or a leaf as it is."""
    if isinstance(value, Counter):  # MultiStepLR keeps its milestones in one
        return Counter({key: function(count) for key, count in value.items()})
    if isinstance(value, Mapping):
        children = {key: function(child) for key, child in value.items()}
        if not isinstance(value, OrderedDict):
            return children
        ordered: Any = OrderedDict(children)
        if hasattr(value, "_metadata"):  # a state dict keeps the versions of its modules here
            ordered._metadata = function(value._metadata)
        return ordered
    if isinstance(value, Namespace | SimpleNamespace):
        namespace = copy.copy(value)
        vars(namespace).update({name: function(child) for name, child in vars(value).items()})
        return namespace
    if isinstance(value, deque):
        return deque(map(function, value), value.maxlen)
    if isinstance(value, set | frozenset):
        members = [function(member) for member in value]
        # An encoded member is a dict, which a set cannot hold. `save` then judges the original.
        is_hashable = not any(isinstance(member, dict) for member in members)
        return type(value)(members if is_hashable else value)
    if isinstance(value, list):
        return [function(child) for child in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(map(function, value))
    return value


def _identify_view(tensor: torch.Tensor) -> object:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    if not is_ordinary or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
    return (*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())


def _holds_placeholder(key: object) -> bool:
    if isinstance(key, tuple | frozenset):
        return any(map(_holds_placeholder, key))
    return isinstance(key, Placeholder)


def _decode_placeholder(placeholder: Placeholder) -> Any:
    name, contents = placeholder.name, placeholder.contents
    if name == _DICT_CONFIG and not contents:
        return _import_omegaconf().DictConfig
    if name in (_DICT_CONFIG, _LIST_CONFIG):
        has_parent = contents.get("_parent") is not None
        return _create_config(_config_content(placeholder, has_parent))
    match contents.get("args"):
        case (value,):
            return _enum_member(name, decode(value))
    raise UnknownObjectError(name)


def _config_content(node: Any, has_parent: bool) -> Any:
    """Return the plain content of a pickled OmegaConf node."""
    if isinstance(node, Placeholder) and node.name.startswith("omegaconf."):
        for field in ("_content", "_val"):
            if field in node.contents:
                return _config_content(node.contents[field], has_parent)
        raise UnknownObjectError(node.name)
    if isinstance(node, dict):
        return {decode(key): _config_content(child, has_parent) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return [_config_content(child, has_parent) for child in node]
    if has_parent and isinstance(node, str) and "${" in node:
        # Without the parent, the interpolation could resolve to a different value.
        raise UnknownObjectError(f"{_DICT_CONFIG}, with interpolations and a parent config")
    return decode(node)


def _create_config(content: Any) -> Any:
    if not isinstance(content, dict | list | tuple):  # `create` would parse a string as YAML
        raise UnknownObjectError(_DICT_CONFIG)
    return _import_omegaconf().OmegaConf.create(content, flags={"allow_objects": True})


def _import_omegaconf() -> Any:
    try:
        return importlib.import_module("omegaconf")
    except ImportError:
        raise UnknownObjectError(f"{_DICT_CONFIG}, which needs `pip install omegaconf`") from None


def _enum_member(name: str, value: object) -> Enum:
    enum = _imported_enum(name)
    if enum is None:
        raise UnknownObjectError(name)
    try:
        return enum(value)
    except (TypeError, ValueError):
        raise UnknownObjectError(f"{name}, which has no member {value!r}") from None


def _imported_enum(name: str) -> type[Enum] | None:
    """Find an enum by its qualified name, among the modules that are already imported."""
    # A spawned process knows the main script as `__mp_main__`.
    parts = name.replace("__mp_main__.", "__main__.").split(".")
    for count in range(len(parts) - 1, 0, -1):
        found: object = sys.modules.get(".".join(parts[:count]))
        for part in parts[count:]:
            found = getattr(found, "__dict__", {}).get(part)  # a lazy module imports on `getattr`
        if isinstance(found, type) and issubclass(found, Enum):
            return found
    return None
