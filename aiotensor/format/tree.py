"""Walking and reshaping trees. A leaf's flat name is its path joined with dots."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from aiotensor.format import limits
from aiotensor.format.manifest import Tree

T = TypeVar("T")

_CONTAINERS = (dict, list, tuple)


def _children(node: Tree) -> Iterable[tuple[Any, Tree]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def leaves(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value with its name, in order."""
    if not isinstance(tree, _CONTAINERS):
        return iter([("", tree)])
    return _leaves_under("", tree)


def _leaves_under(prefix: str, node: Tree) -> Iterator[tuple[str, Any]]:
    for key, child in _children(node):
        if isinstance(child, _CONTAINERS):
            yield from _leaves_under(f"{prefix}{key}.", child)
        else:
            yield f"{prefix}{key}", child


def check_names(tree: Tree) -> None:
    """Refuse a small tree whose flat names would be huge, without making them."""

    def chars_under(prefix_chars: int, node: Tree) -> int:
        total = 0
        for key, child in _children(node):
            chars = prefix_chars + len(str(key)) + 1
            total += chars + (chars_under(chars, child) if isinstance(child, _CONTAINERS) else 0)
        return total

    if isinstance(tree, _CONTAINERS):
        limits.check("the length of all names together", chars_under(0, tree), limits.NAME_CHARS)


def replace_leaves(tree: Tree, kind: type[T], replace: Callable[[str, T], Any]) -> Tree:
    """A copy of the tree with `replace(name, leaf)` in the place of each leaf of that kind."""
    return replace("", tree) if isinstance(tree, kind) else _replaced("", tree, kind, replace)


# Not a closure: a recursive one is a cycle, which would keep tensors alive until a collection.
def _replaced(prefix: str, node: Tree, kind: type[T], replace: Callable[[str, T], Any]) -> Tree:
    if not isinstance(node, _CONTAINERS):
        return node
    values = [
        replace(f"{prefix}{key}", child)
        if isinstance(child, kind)
        else _replaced(f"{prefix}{key}.", child, kind, replace)
        for key, child in _children(node)
    ]
    if not isinstance(node, dict):
        return type(node)(values)
    mapping = type(node)(zip(node, values, strict=True))
    if isinstance(node, OrderedDict):
        vars(mapping).update(vars(node))  # a state_dict's _metadata
    return mapping


def subtree(tree: Tree, root: str) -> Tree:
    """The part named `root`, whether the dots in that name are nesting or part of the keys."""
    found = list(_subtrees(tree, root))
    if not found:
        raise ValueError(f"root {root!r} names nothing in the checkpoint")
    if len(found) > 1:
        raise ValueError(f"root {root!r} names {len(found)} different parts of the checkpoint")
    return found[0]


def _subtrees(node: Tree, root: str) -> Iterator[Tree]:
    if not isinstance(node, _CONTAINERS):
        return
    for key, child in _children(node):
        if str(key) == root:
            yield child
        elif root.startswith(f"{key}."):
            yield from _subtrees(child, root.removeprefix(f"{key}."))
    if isinstance(node, dict) and (below := _keys_below(node, root)):
        if versions := getattr(node, "_metadata", None):
            own = {"": versions[root]} if root in versions else {}
            vars(below)["_metadata"] = own | _keys_below(versions, root)
        yield below


def _keys_below(mapping: dict[Any, Tree], root: str) -> dict[str, Tree]:
    prefix = f"{root}."
    return type(mapping)(
        (key.removeprefix(prefix), child)
        for key, child in mapping.items()
        if isinstance(key, str) and key.startswith(prefix)
    )
