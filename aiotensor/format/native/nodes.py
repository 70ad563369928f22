"""Converting between a tree and the nodes that a native index stores.

A node is a simple value, or an array that starts with a tag such as "tensor" or "dict".
docs/aiot-format.md has the grammar.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.composite import (
    FEATURES,
    VALUES_FEATURE,
    Composite,
    Opaque,
    check_keys,
    holds_tensors,
)
from aiotensor.format.manifest import TensorEntry, Tree


class NodeEncoder:
    """Turns a tree into nodes. `numbers` has each tensor's position in the index.

    Attributes:
        features: The features that the nodes so far require.
    """

    def __init__(self, numbers: Mapping[TensorEntry, int]) -> None:
        self._numbers = numbers
        self.features: set[str] = set()

    def encode(self, node: Tree) -> Any:
        if type(node) is str:
            return node
        if isinstance(node, TensorEntry):
            return ("tensor", self._numbers[node])
        if isinstance(node, Counter):
            self.features.add(VALUES_FEATURE)
            return ("counter", *self._encode_items(node))
        if isinstance(node, dict):
            _check_key_types(node)
            if isinstance(node, OrderedDict):
                versions = self.encode(getattr(node, "_metadata", None))
                return ("odict", *self._encode_items(node), versions)
            return ("dict", *self._encode_items(node))
        if isinstance(node, list | tuple):
            return (type(node).__name__, [self.encode(item) for item in node])
        if isinstance(node, Composite):
            if isinstance(node, Opaque) or node.type not in FEATURES:
                raise TypeError(f"a {node.type[:200]!r} cannot be stored; flat=True leaves it out")
            self.features.add(FEATURES[node.type])
            _check_key_types(node.parts)
            return ("value", node.type, *self._encode_items(node.parts))
        if type(node) is int and not -(1 << 63) <= node < 1 << 64:
            return ("int", node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True))
        return node

    def _encode_items(self, mapping: dict[Any, Tree]) -> tuple[list[Any], list[Any]]:
        check_keys(mapping)
        return list(map(self.encode, mapping)), list(map(self.encode, mapping.values()))


def _check_key_types(mapping: dict[Any, Tree]) -> None:
    for key in mapping:
        if type(key) not in (str, int):
            raise TypeError(f"the key {key!r} is not a string or an integer, so cannot be stored")


def decode(
    node: Any, entries: Sequence[TensorEntry], features: Collection[str]
) -> tuple[Tree, int]:
    """Return the tree for an untrusted node, and the number of `entries` that it leaves out.

    Args:
        node: The root node.
        entries: The index's tensors, in order.
        features: The features that the index requires. Nodes of other features are malformed.
    """
    decoder = _NodeDecoder(entries, features)
    return decoder.decode(node), len(entries) - len(decoder.used)


class _NodeDecoder:
    def __init__(self, entries: Sequence[TensorEntry], features: Collection[str]) -> None:
        self._entries = entries
        self._features = frozenset(features)
        self.used: set[int] = set()

    def decode(self, node: Any, depth: int = 0) -> Tree:
        match node:
            case ["tensor", number] if type(number) is int and 0 <= number < len(self._entries):
                self.used.add(number)
                return self._entries[number]
            case None | int() | float() | str() | bytes():
                return node
            case ["int", bytes(value)]:
                return int.from_bytes(value, "little", signed=True)
            case ["list", list(items)]:
                return self._decode_all(items, depth)
            case ["tuple", list(items)]:
                return tuple(self._decode_all(items, depth))
            case ["dict", list(keys), list(values)]:
                return self._decode_dict(keys, values, depth)
            case ["odict", list(keys), list(values), versions]:
                mapping = OrderedDict(self._decode_dict(keys, values, depth))
                if versions is not None:
                    [versions] = self._decode_all([versions], depth)
                    if not isinstance(versions, dict) or holds_tensors(versions):
                        raise FormatError("the _metadata of a state_dict is malformed")
                    vars(mapping)["_metadata"] = versions
                return mapping
            case ["counter", list(keys), list(values)] if VALUES_FEATURE in self._features:
                return Counter(self._decode_dict(keys, values, depth, any_key=True))
            case ["value", str(kind), list(keys), list(values)] if (
                FEATURES.get(kind) in self._features
            ):
                return Composite.of(kind, self._decode_dict(keys, values, depth))
        raise FormatError("the index has a malformed node in its tree")

    def _decode_all(self, nodes: list[Any], depth: int) -> list[Tree]:
        """Decode the children of a container that is at `depth`."""
        limits.check("the nesting depth", depth + 1, limits.NESTING)
        return [node if type(node) is str else self.decode(node, depth + 1) for node in nodes]

    def _decode_dict(
        self, keys: list[Any], values: list[Any], depth: int, *, any_key: bool = False
    ) -> dict[Any, Tree]:
        keys = self._decode_all(keys, depth)
        if any_key and not all(map(_is_key, keys)):
            raise FormatError("the index has a key that cannot be hashed")
        if not any_key and not set(map(type, keys)) <= {str, int}:
            raise FormatError("the index has a key that is neither text nor an integer")
        check_keys(keys)
        mapping = dict(zip(keys, self._decode_all(values, depth), strict=False))
        if not len(mapping) == len(keys) == len(values):
            raise FormatError("the index has a dict whose keys repeat or do not match its values")
        return mapping


def _is_key(node: Tree) -> bool:
    if isinstance(node, tuple):
        return all(map(_is_key, node))
    if isinstance(node, int):
        limits.check("an integer key's size in bits", node.bit_length(), limits.KEY_BITS)
    return not isinstance(node, list | dict) and not holds_tensors(node)
