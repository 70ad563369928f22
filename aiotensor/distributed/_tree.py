"""Converts between the flat items of `torch.distributed.checkpoint` (DCP) and a checkpoint's tree.

DCP's default planner flattens a state dict into items, each of which is a tensor or a value to
pickle. It records the path of keys and list positions that leads to each item. The writer rebuilds
the tree from those paths, and the reader flattens a tree in the way that the planner does.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from aiotensor.format.manifest import TensorEntry, Tree

ItemPath: TypeAlias = tuple[str | int, ...]
"""The path from the root to an item: strings are dict keys, and integers are list positions."""

PICKLED_KEY = "aiotensor.pickled"
"""The metadata key for a JSON list of names: the uint8 tensors that hold `torch.save` output."""


def is_item(node: object) -> bool:
    """Return whether the default planner treats `node` as one item, instead of descending into it.

    The planner descends into every dict, and into a list that holds a tensor or a dict.
    """
    if isinstance(node, list):
        return all(is_item(child) and not isinstance(child, TensorEntry) for child in node)
    return not isinstance(node, dict)


def flatten(node: Tree, path: ItemPath = ()) -> Iterator[tuple[ItemPath, Any]]:
    """Yield each item of a tree with its path. Like the planner, this turns keys into strings."""
    if is_item(node):
        yield path, node
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from flatten(child, (*path, str(key)))
    else:
        for position, child in enumerate(node):
            yield from flatten(child, (*path, position))


def item_name(path: ItemPath) -> str:
    """Return the flat name of an item, which DCP calls its fully qualified name (`fqn`)."""
    return ".".join(map(str, path))


def unflatten(items: Mapping[ItemPath, Any]) -> Tree:
    """Build the tree that has each item at its path. A gap in a list is filled with None."""
    root = _Branch()
    for path, value in items.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, _Branch())
        node[path[-1]] = value
    return _branches_to_containers(root)


class _Branch(dict[str | int, Any]):
    """An inner node of a tree that is being built. It becomes a list if all its keys are ints."""


def _branches_to_containers(node: Any) -> Tree:
    if not isinstance(node, _Branch):
        return node
    children = {key: _branches_to_containers(child) for key, child in node.items()}
    positions = [key for key in children if isinstance(key, int)]
    if positions and len(positions) == len(children):
        return [children.get(position) for position in range(max(positions) + 1)]
    return children
