"""Walking and reshaping trees of dicts, lists and tuples.

A leaf is any value that is not one of these containers. Its flat name is the keys and positions on
its path, joined with dots. A leaf that is the whole tree has the name "".
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiotensor.format import limits
from aiotensor.format.manifest import Tree

T = TypeVar("T")

_CONTAINERS = (dict, list, tuple)


def _children(node: Tree) -> Iterable[tuple[Any, Tree]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def leaves(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Yield the flat name and the value of every leaf, in order."""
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
    """Raise `LimitError` if the flat names would be too long in total, without building them."""

    def chars_under(prefix_chars: int, node: Tree) -> int:
        total = 0
        for key, child in _children(node):
            chars = prefix_chars + len(str(key)) + 1
            total += chars + (chars_under(chars, child) if isinstance(child, _CONTAINERS) else 0)
        return total

    if isinstance(tree, _CONTAINERS):
        limits.check("the length of all names together", chars_under(0, tree), limits.NAME_CHARS)


def replace_leaves(tree: Tree, kind: type[T], replace: Callable[[str, T], Any]) -> Tree:
    """Return a copy of the tree with `replace(name, leaf)` in place of each leaf of type `kind`."""
    if isinstance(tree, kind):
        return replace("", tree)
    return _replace_under("", tree, kind, replace)


# This is not a closure, because a recursive closure is a reference cycle. The cycle would keep
# tensors alive until the next garbage collection.
def _replace_under(
    prefix: str, node: Tree, kind: type[T], replace: Callable[[str, T], Any]
) -> Tree:
    if not isinstance(node, _CONTAINERS):
        return node
    values = [
        replace(f"{prefix}{key}", child)
        if isinstance(child, kind)
        else _replace_under(f"{prefix}{key}.", child, kind, replace)
        for key, child in _children(node)
    ]
    if not isinstance(node, dict):
        return type(node)(values)
    mapping = type(node)(zip(node, values, strict=True))
    if isinstance(node, OrderedDict):
        vars(mapping).update(vars(node))  # keeps the `_metadata` attribute of a state dict
    return mapping


def subtree(tree: Tree, root: str) -> Tree:
    """Return the part of the tree whose flat name is `root`.

    A dot in `root` can stand for a level of nesting or be part of a key. For example, the root "a"
    selects `{"b": x}` from both `{"a": {"b": x}}` and `{"a.b": x}`. Raises `ValueError` unless
    exactly one part matches.
    """
    return subtrees(tree, [root])[root]


@dataclass
class _RootPath:
    """A node in a trie of the wanted roots, which are split at their dots."""

    children: dict[str, "_RootPath"] = field(default_factory=dict)
    found: list[Tree] | None = None
    """The parts of the tree that this path could mean. None if the path only leads to a root."""


def subtrees(tree: Tree, roots: Iterable[str]) -> dict[str, Tree]:
    """Return the `subtree` for each of `roots`, in one walk of the tree."""
    top = _RootPath()
    found_by_root: dict[str, list[Tree]] = {}
    for root in roots:
        path = top
        for component in root.split("."):
            path = path.children.setdefault(component, _RootPath())
        path.found = found_by_root[root] = []
    _find_subtrees(tree, top)
    for root, found in found_by_root.items():
        if not found:
            raise ValueError(f"root {root!r} names nothing in the checkpoint")
        if len(found) > 1:
            raise ValueError(f"root {root!r} names {len(found)} different parts of the checkpoint")
    return {root: found[0] for root, found in found_by_root.items()}


def _find_subtrees(node: Tree, start: _RootPath) -> None:
    """Add each part of `node` that a root below `start` could mean to that root's `found`."""
    if not isinstance(node, _CONTAINERS) or not start.children:
        return
    groups: dict[str, dict[str, Tree]] = {}  # for each root that ends inside keys, their items
    for key, child in _children(node):
        components, path = str(key).split("."), start
        for count, component in enumerate(components, 1):
            if component not in path.children:
                break
            path = path.children[component]
            if count == len(components):
                if path.found is not None:
                    path.found.append(child)
                _find_subtrees(child, path)
            elif path.found is not None and isinstance(key, str):
                root = ".".join(components[:count])
                if root not in groups:
                    groups[root] = _empty_group(node, root)
                    path.found.append(groups[root])
                groups[root][key[len(root) + 1 :]] = child


def _empty_group(mapping: Tree, root: str) -> dict[str, Tree]:
    """Return an empty dict for the items of `mapping` whose keys start with `root` and a dot."""
    group: dict[str, Tree] = type(mapping)()
    # A state dict's `_metadata` is keyed by module name, so its keys lose the prefix too.
    if versions := getattr(mapping, "_metadata", None):
        root_version = {"": versions[root]} if root in versions else {}
        vars(group)["_metadata"] = root_version | _keys_below(versions, root)
    return group


def _keys_below(mapping: dict[Any, Tree], root: str) -> dict[str, Tree]:
    """Return the items whose keys start with `root` and a dot, with that prefix removed."""
    prefix = f"{root}."
    return type(mapping)(
        (key.removeprefix(prefix), child)
        for key, child in mapping.items()
        if isinstance(key, str) and key.startswith(prefix)
    )
