"""The tree node for a value that is neither a basic container, a simple value nor a dense tensor.

A `Composite` only describes its value, as a type and named parts. So a manifest needs no torch, and
a value's tensors can be fetched like any others. `aiotensor.tensors.rebuild` creates the values at
the end of a load.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from aiotensor.format import limits, plain_values
from aiotensor.format.manifest import TensorEntry, Tree

VALUES_FEATURE = "values"

FEATURES = dict.fromkeys(
    [
        *plain_values.BUILDERS,
        *("torch.dtype", "torch.device", "torch.layout", "torch.qscheme", "torch.Size"),
    ],
    VALUES_FEATURE,
)
"""The types that a native file can store, each with the feature that the file then requires."""

TENSOR_TYPES = {"torch.sparse", "torch.quantized", "torch.nested"}
"""The types whose value is one tensor, which is made of several dense ones."""

_MAX_LABEL_CHARS = 200
_MAX_LABEL_ITEMS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Composite:
    """A value of a known type, such as a set, a `torch.dtype` or a sparse tensor."""

    type: str
    parts: dict[str | int, Tree]
    """What the value is made from. docs/aiot-format.md lists the parts of the stored types."""
    has_tensors: bool
    """True if a walk of the tree descends into `parts`. Otherwise the node is a leaf."""

    @classmethod
    def of(cls, type: str, parts: dict[str | int, Tree]) -> Self:
        return cls(type, parts, holds_tensors(parts))

    @property
    def is_tensor(self) -> bool:
        return self.type in TENSOR_TYPES

    def __repr__(self) -> str:
        """Return the text that stands for the node in a flat name, if it is a dict's key."""
        if self.type in ("numpy.scalar", "complex", "path"):
            with suppress(*plain_values.MALFORMED):
                return str(plain_values.BUILDERS[self.type](self.parts))[:_MAX_LABEL_CHARS]
        if self.type == "torch.Size" and _are_short(self.parts.get("items")):
            return repr(tuple(self.parts["items"]))
        name = self.parts.get("name")
        if self.type.startswith("torch.") and isinstance(name, str):
            return (name if self.type == "torch.device" else f"torch.{name}")[:_MAX_LABEL_CHARS]
        return f"<{self.type[:_MAX_LABEL_CHARS]}>"


class Opaque(Composite):
    """A pickled object that is not understood. It loads as a `Placeholder`, and cannot be stored.

    `type` is the name of its class, as the file states it, and `parts` is its `contents`.
    """

    @property
    def is_tensor(self) -> bool:
        return False

    def __repr__(self) -> str:
        # The members of an enum differ only in their argument.
        arguments = self.parts.get("args")
        detail = (
            f"({', '.join(map(repr, arguments))})" if arguments and _are_short(arguments) else ""
        )
        return f"<{(self.type[:_MAX_LABEL_CHARS] + detail)[:_MAX_LABEL_CHARS]}>"


def _are_short(items: Tree) -> bool:
    """Return True for a few small integers and strings, which are cheap to put in a label."""
    return (
        isinstance(items, list | tuple)
        and len(items) <= _MAX_LABEL_ITEMS
        and all(
            (type(item) is int and item.bit_length() <= 64)
            or (type(item) is str and len(item) <= _MAX_LABEL_CHARS)
            for item in items
        )
    )


def holds_tensors(node: Tree) -> bool:
    """Return True if a `TensorEntry` is `node`, or is anywhere among its values."""
    if isinstance(node, Composite):
        return node.has_tensors
    if isinstance(node, dict | list | tuple):
        return any(map(holds_tensors, node.values() if isinstance(node, dict) else node))
    return isinstance(node, TensorEntry)


def check_keys(keys: Iterable[object]) -> None:
    """Raise `LimitError` if the keys of a dict, or the members of a set, are too costly to hash."""
    others: Collection[object] = [key for key in keys if type(key) is not str]
    for key in others:
        if type(key) is int:
            limits.check("an integer key's size in bits", key.bit_length(), limits.KEY_BITS)
    plain_values.check_collisions(others)
