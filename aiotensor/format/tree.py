"""Walking and reshaping trees.

The branches of a tree are its dicts, lists and tuples, and each `Composite` that has tensors. Any
other value is a leaf. Its flat name is the keys and positions on its path, joined with dots. A leaf
that is the whole tree has the name "".
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, plain_values
from aiotensor.format.composite import Composite, Opaque
from aiotensor.format.manifest import Tree

T = TypeVar("T")

Rebuild: TypeAlias = Callable[[str, Composite, dict[Any, Any]], Any]
"""Takes a node's flat name, the node and its finished parts, and returns the node's value."""

_CONTAINERS = (dict, list, tuple, Composite)


def _is_branch(node: Tree) -> bool:
    return node.has_tensors if isinstance(node, Composite) else isinstance(node, _CONTAINERS)


def _children(node: Tree) -> Iterable[tuple[Any, Tree]]:
    if isinstance(node, Composite):
        return node.parts.items()
    return node.items() if isinstance(node, dict) else enumerate(node)


def leaves(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Yield the flat name and the value of every leaf, in order."""
    return _leaves_under("", tree) if _is_branch(tree) else iter([("", tree)])


def _leaves_under(prefix: str, node: Tree) -> Iterator[tuple[str, Any]]:
    for key, child in _children(node):
        if isinstance(child, _CONTAINERS) and _is_branch(child):
            yield from _leaves_under(f"{prefix}{key}.", child)
        else:
            yield f"{prefix}{key}", child


def composites(tree: Tree) -> Iterator[tuple[str, Composite]]:
    """Yield the flat name and the node of every `Composite`, each before those inside it."""
    return _composites_in("", "", tree, stop_at=())


def opaque_objects(tree: Tree) -> dict[str, str]:
    """Return the class of each outermost object that is not understood, by flat name."""
    found = _composites_in("", "", tree, stop_at=(Opaque,))
    return {name: node.type for name, node in found if isinstance(node, Opaque)}


def _composites_in(
    name: str, prefix: str, node: Tree, stop_at: tuple[type, ...]
) -> Iterator[tuple[str, Composite]]:
    if isinstance(node, Composite):
        yield name, node
    if isinstance(node, _CONTAINERS) and not isinstance(node, stop_at):
        for key, child in _children(node):
            if isinstance(child, _CONTAINERS):
                yield from _composites_in(f"{prefix}{key}", f"{prefix}{key}.", child, stop_at)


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


def replace_leaves(
    tree: Tree, kind: type[T], replace: Callable[[str, T], Any], rebuild: Rebuild | None = None
) -> Tree:
    """Return a copy of the tree with `replace(name, leaf)` in place of each leaf of type `kind`.

    With `rebuild`, each `Composite` is replaced too, even one that is a key.
    """
    if isinstance(tree, kind):
        return replace("", tree)
    return _replace_under("", tree, kind, replace, rebuild)


# This is not a closure, because a recursive closure is a reference cycle. The cycle would keep
# tensors alive until the next garbage collection.
def _replace_under(
    prefix: str,
    node: Tree,
    kind: type[T],
    replace: Callable[[str, T], Any],
    rebuild: Rebuild | None,
) -> Tree:
    if not isinstance(node, _CONTAINERS):
        return node
    if isinstance(node, Composite):
        if not (rebuild or node.has_tensors):
            return node
        parts = _replace_under(prefix, node.parts, kind, replace, rebuild)
        return rebuild(prefix[:-1], node, parts) if rebuild else type(node)(node.type, parts, True)
    values = [
        replace(f"{prefix}{key}", child)
        if isinstance(child, kind)
        else _replace_under(f"{prefix}{key}.", child, kind, replace, rebuild)
        for key, child in _children(node)
    ]
    if not isinstance(node, dict):
        return type(node)(values)
    keys: Iterable[Any] = node
    if rebuild and not set(map(type, node)).isdisjoint((tuple, Composite, Opaque)):
        keys = [_replace_under(f"{prefix}{key}.", key, kind, replace, rebuild) for key in node]
        _check_rebuilt_keys(keys)
    mapping = dict(zip(keys, values, strict=True))
    if type(node) is not dict:
        mapping = type(node)(mapping)
    # Keep the `_metadata` attribute of a state dict.
    if isinstance(node, OrderedDict):
        attributes = vars(node)
        if rebuild:
            attributes = _replace_under(prefix, attributes, kind, replace, rebuild)
        vars(mapping).update(attributes)
    return mapping


def _check_rebuilt_keys(keys: list[Any]) -> None:
    """Raise `FormatError` unless the keys can all be in one dict. Nodes differ even when equal."""
    try:
        plain_values.check_collisions(keys)
        are_distinct = len(set(keys)) == len(keys)
    except (TypeError, ValueError):
        are_distinct = False
    if not are_distinct:
        raise FormatError("the file has a dict whose keys repeat or cannot be hashed")


def subtree(tree: Tree, root: str) -> Tree:
    """Return the part of the tree whose flat name is `root`.

    A dot in `root` can stand for a level of nesting or be part of a key. For example, the root "a"
    selects `{"b": x}` from both `{"a": {"b": x}}` and `{"a.b": x}`. Raises `ValueError` unless
    exactly one part matches.

    For an object that is not understood and has tensors, such as a module, returns its contents.
    """
    found = subtrees(tree, [root])[root]
    return found.parts if isinstance(found, Opaque) and found.has_tensors else found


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
    if not _is_branch(node) or not start.children:
        return
    if isinstance(node, Composite):
        node = node.parts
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
