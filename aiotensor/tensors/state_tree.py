"""Turns the caller's state into the tree that a save stores.

Values that cannot be stored are noted while the tree is built, and one error gives all their flat
names.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from aiotensor.format import dtypes, limits, torchao, tree
from aiotensor.format.composite import Composite, holds_tensors
from aiotensor.format.encoding import list_refused
from aiotensor.format.manifest import Notes, TensorEntry, TorchaoPart, Tree
from aiotensor.tensors import frameworks, ops, quantized
from aiotensor.tensors.describe import describe
from aiotensor.tensors.state_limits import check_state_limits

_BASIC_TYPES = {type(None), bool, int, float, str, bytes, list, tuple, dict, OrderedDict}


class _RefusedError(Exception):
    """A value cannot be stored. The arguments are the error class for the caller, and a message."""


class StateConverter:
    """Converts one state.

    Args:
        tensor_entry: Returns the entry for a tensor that can be stored, given its name and notes.
        array_entry: Returns the entry for a NumPy array or scalar of numbers, given its name.
    """

    def __init__(
        self,
        tensor_entry: Callable[[torch.Tensor, str, Notes | None], TensorEntry],
        array_entry: Callable[[Any, str], TensorEntry],
    ) -> None:
        self._new_tensor_entry = tensor_entry
        self._array_entry = array_entry
        self._paddle_tensors: dict[int, tuple[object, torch.Tensor]] = {}
        """Each Paddle tensor by id, with its torch view. Holding the tensor keeps its id unique."""
        self._refused: list[tuple[type[Exception], str]] = []
        self._open: set[int] = set()
        """The ids of the containers around the value that is being converted."""

    def tree_of(self, state: object) -> Tree:
        """Return the tree for `state`, or raise an error that lists what cannot be stored."""
        check_state_limits(state)
        structure = self._convert(state, "", 0)
        if self._refused:
            raise self._refused[0][0](list_refused([message for _, message in self._refused]))
        tree.check_names(structure)
        return structure

    def _convert(self, node: object, name: str, depth: int) -> Tree:
        """Return the tree for `node`. If it cannot be stored, note why and return None."""
        try:
            return self._convert_value(node, name, depth)
        except _RefusedError as refusal:
            self._refused.append(refusal.args)
            return None

    def _convert_value(self, node: Any, name: str, depth: int) -> Tree:
        if frameworks.is_paddle(node):
            if id(node) not in self._paddle_tensors:  # convert once, so that tied tensors stay tied
                self._paddle_tensors[id(node)] = node, frameworks.to_torch(node)
            _, node = self._paddle_tensors[id(node)]
        if isinstance(node, torch.Tensor):
            return self._tensor_entry(node, name)
        if _is_numeric_array(node):
            return self._array_entry(node, name)
        described = None if type(node) in _BASIC_TYPES else describe(node)
        if not described and not isinstance(node, Mapping | list | tuple):
            return _to_primitive(node, name)
        if depth == limits.NESTING or id(node) in self._open:
            message = f"{name[:200]!r} contains itself or is nested over {limits.NESTING} deep"
            raise _RefusedError(ValueError, message)
        self._open.add(id(node))
        try:
            if described:
                return Composite.of(described[0], self._convert_items(described[1], name, depth))
            return self._convert_container(node, name, depth)
        finally:
            self._open.remove(id(node))

    def _convert_container(self, node: Any, name: str, depth: int) -> Tree:
        prefix = f"{name}." if depth else ""
        if not isinstance(node, Mapping):
            items = [self._convert(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        mapping = self._convert_items(node, name, depth)
        if isinstance(node, Counter):
            return Counter(mapping)
        if isinstance(node, OrderedDict):
            mapping = OrderedDict(mapping)
            if getattr(node, "_metadata", None) is not None:
                metadata = self._convert_metadata(vars(node)["_metadata"], prefix, depth)
                vars(mapping)["_metadata"] = metadata
        return mapping

    def _convert_items(self, node: Mapping[Any, Any], name: str, depth: int) -> dict[Any, Tree]:
        prefix = f"{name}." if depth else ""
        mapping: dict[Any, Tree] = {}
        for key, value in list(node.items()):
            try:
                if isinstance(node, Counter):
                    key = self._convert_counted(key, name, depth)
                else:
                    key = _to_key(key, name)
                    if quantized.is_quantized(value) and isinstance(key, str):
                        mapping |= self._part_entries(node, prefix, key)
                        continue
            except _RefusedError as refusal:
                self._refused.append(refusal.args)
                key = "?"
            mapping[key] = self._convert(value, f"{prefix}{key}", depth + 1)
        return mapping

    def _part_entries(self, node: Mapping[Any, Any], prefix: str, key: str) -> dict[str, Tree]:
        """Return the items that stand for the quantized weight `node[key]`."""
        name = prefix + key
        try:
            description, parts = quantized.take_apart(node[key], name)
        except TypeError as error:
            raise _RefusedError(TypeError, str(error)) from None
        entries = {}
        for part, tensor in parts.items():
            part_key = torchao.part_key(key, part)
            if part_key in node:
                raise _RefusedError(ValueError, f"{name!r} needs the name {part_key!r} for a part")
            notes = Notes(torchao=TorchaoPart(part, description))
            entries[part_key] = self._tensor_entry(tensor, prefix + part_key, notes)
        return entries

    def _convert_counted(self, key: object, name: str, depth: int) -> Tree:
        """Convert a key of a `Counter`. Like a set's member, it can be more than a dict's key."""
        if type(key) in (str, int):
            return _to_key(key, name)
        if isinstance(key, tuple) and not isinstance(key, torch.Size) and depth < limits.NESTING:
            return tuple(self._convert_counted(item, name, depth + 1) for item in key)
        # As an entry, a NumPy scalar would be a tensor, which a key cannot hold.
        if isinstance(key, numpy.generic) and (described := describe(key)):
            return Composite.of(*described)
        converted = self._convert_value(key, name, depth + 1)
        if holds_tensors(converted) or isinstance(converted, dict | list):
            raise _RefusedError(TypeError, f"{name!r} has a key that is not plain data")
        return converted

    def _convert_metadata(self, metadata: object, prefix: str, depth: int) -> Tree:
        """Convert the `_metadata` attribute of a state dict, where torch keeps module versions."""
        converted = self._convert(metadata, f"{prefix}_metadata", depth + 1)
        if holds_tensors(converted) or not isinstance(converted, dict):
            name = f"{prefix}_metadata"
            raise _RefusedError(TypeError, f"{name!r} must be a dict without tensors")
        return converted

    def _tensor_entry(
        self, tensor: torch.Tensor, name: str, notes: Notes | None = None
    ) -> TensorEntry:
        if problem := ops.why_unsupported(tensor):
            if quantized.is_quantized(tensor):
                problem = "a quantized weight that is not under a string key of a dict"
            raise _RefusedError(TypeError, f"{name!r} is {problem}, which cannot be stored")
        return self._new_tensor_entry(tensor, name, notes)


def _is_numeric_array(value: object) -> bool:
    """Return True for a NumPy array or scalar that can be stored like a tensor."""
    return (
        isinstance(value, numpy.ndarray | numpy.number | numpy.bool_)
        and value.dtype.name in dtypes.NUMPY
        and not isinstance(value, numpy.ma.MaskedArray)
    )


def _to_primitive(value: object, name: str) -> object:
    """Return `value` as exactly None, bool, int, float, bytes or str, or raise.

    An instance of a subclass, such as torch's version string, is converted to the base type.
    """
    if value is None or isinstance(value, bool):
        return value
    # The base type's methods are called directly, in case a subclass overrides them.
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, str):
        try:
            return str.encode(value).decode()
        except UnicodeEncodeError:
            raise _RefusedError(
                ValueError, f"{name!r} has text that is not valid Unicode"
            ) from None
    advice = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
    where = repr(name) if name else "the state"
    kind = type(value).__name__ + (f" of {value.dtype}" if isinstance(value, numpy.ndarray) else "")
    raise _RefusedError(TypeError, f"{where} is of type {kind}, which cannot be stored{advice}")


def _to_key(key: object, name: str) -> str | int:
    """Return a key of the mapping `name` as exactly str or int, or raise."""
    if type(key) is str and key.isascii():
        return key
    if isinstance(key, numpy.integer) and not isinstance(key, numpy.timedelta64):
        return int(key)
    if isinstance(key, bool) or not isinstance(key, str | int):
        where = repr(name) if name else "the state"
        message = f"{where} has the key {key!r:.200}, which is not a string or an integer"
        raise _RefusedError(TypeError, message)
    if isinstance(key, str):
        return str(_to_primitive(key, f"{name}.{key}" if name else key))
    if key.bit_length() > limits.KEY_BITS:
        message = f"{name!r} has an integer key of over {limits.KEY_BITS} bits"
        raise _RefusedError(ValueError, message)
    return int(key)
