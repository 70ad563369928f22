"""Converting between a tree and the nodes that a native index stores.

A node is a simple value, or an array that starts with a tag such as "tensor" or "dict".
docs/aiot-format.md has the grammar.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.manifest import TensorEntry, Tree


def encode(node: Tree, numbers: Mapping[TensorEntry, int]) -> Any:
    """Return the node for a tree. `numbers` has each tensor's position in the index."""
    if isinstance(node, TensorEntry):
        return ("tensor", numbers[node])
    if isinstance(node, dict):
        for key in node:
            if type(key) not in (str, int):
                raise TypeError(
                    f"the key {key!r} is not a string or an integer, so cannot be stored"
                )
        _check_huge_keys(node)
        keys = [encode(key, numbers) for key in node]
        values = [encode(value, numbers) for value in node.values()]
        if isinstance(node, OrderedDict):
            return ("odict", keys, values, encode(getattr(node, "_metadata", None), {}))
        return ("dict", keys, values)
    if isinstance(node, list | tuple):
        return (type(node).__name__, [encode(item, numbers) for item in node])
    if type(node) is int and not -(1 << 63) <= node < 1 << 64:
        return ("int", node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True))
    return node


def decode(node: Any, entries: Sequence[TensorEntry], depth: int = 0) -> Tree:
    """Return the tree for an untrusted node. `entries` is the index's tensors, in order."""
    match node:
        case ["tensor", number] if type(number) is int and 0 <= number < len(entries):
            return entries[number]
        case None | int() | float() | str() | bytes():
            return node
        case ["int", bytes(value)]:
            return int.from_bytes(value, "little", signed=True)
        case ["list", list(items)]:
            return _decode_all(items, entries, depth)
        case ["tuple", list(items)]:
            return tuple(_decode_all(items, entries, depth))
        case ["dict", list(keys), list(values)]:
            return _decode_dict(keys, values, entries, depth)
        case ["odict", list(keys), list(values), versions]:
            mapping = OrderedDict(_decode_dict(keys, values, entries, depth))
            if versions is not None:
                [versions] = _decode_all([versions], (), depth)
                if not isinstance(versions, dict):
                    raise FormatError("the _metadata of a state_dict is not a dict")
                vars(mapping)["_metadata"] = versions
            return mapping
    raise FormatError("the index has a malformed node in its tree")


def _decode_all(nodes: list[Any], entries: Sequence[TensorEntry], depth: int) -> list[Tree]:
    """Decode the children of a container that is at `depth`."""
    limits.check("the nesting depth", depth + 1, limits.NESTING)
    return [node if type(node) is str else decode(node, entries, depth + 1) for node in nodes]


def _decode_dict(
    keys: list[Any], values: list[Any], entries: Sequence[TensorEntry], depth: int
) -> dict[str | int, Tree]:
    keys = _decode_all(keys, (), depth)
    non_string_keys = [key for key in keys if type(key) is not str]
    _check_huge_keys(non_string_keys)
    for key in non_string_keys:
        if type(key) is not int:
            raise FormatError("the index has a key that is neither text nor an integer")
        limits.check("an integer key's size in bits", key.bit_length(), limits.KEY_BITS)
    mapping = dict(zip(keys, _decode_all(values, entries, depth), strict=False))
    if not len(mapping) == len(keys) == len(values):
        raise FormatError("the index has a dict whose keys repeat or do not match its values")
    return mapping


def _check_huge_keys(keys: Iterable[object]) -> None:
    """Limit the number of huge integer keys, which a file could choose to have equal hashes."""
    count = sum(type(key) is int and key.bit_length() > 64 for key in keys)
    limits.check("the number of a dict's keys of over 64 bits", count, limits.ODD_KEYS)
