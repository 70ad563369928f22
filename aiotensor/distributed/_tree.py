"""How a distributed checkpoint's flat items and an aiotensor tree correspond."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from aiotensor.format.manifest import TensorEntry, Tree

Path: TypeAlias = tuple[str | int, ...]

PICKLED_KEY = "aiotensor.pickled"
"""In the metadata: a JSON list of the uint8 tensors that hold what `torch.save` made of a value."""


def is_item(node: object) -> bool:
    """Whether the default planner stops here, rather than going on to what it holds."""
    if isinstance(node, list):
        return all(is_item(one) and not isinstance(one, TensorEntry) for one in node)
    return not isinstance(node, dict)


def items_of(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if is_item(node):
        yield path, node
    else:
        children = (
            ((str(k), v) for k, v in node.items()) if isinstance(node, dict) else enumerate(node)
        )
        for key, child in children:
            yield from items_of(child, (*path, key))


def tree_of(items: Mapping[Path, Any]) -> Tree:
    root = _Branch()
    for path, value in items.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, _Branch())
        node[path[-1]] = value
    return _settled(root)


class _Branch(dict[str | int, Any]):
    pass


def _settled(node: Any) -> Tree:
    if not isinstance(node, _Branch):
        return node
    children = {key: _settled(child) for key, child in node.items()}
    positions = [key for key in children if isinstance(key, int)]
    if positions and len(positions) == len(children):
        return [children.get(position) for position in range(max(positions) + 1)]
    return children
