"""Naming the tensors of a pickle that are not in its tree, so that a call can warn of them."""

from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from aiotensor.format.pytorch.pickles import Call, Global, Reference

_MAX_NAME_CHARS = 200
# A module's attributes are in these dicts, which are no part of their names.
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")


def names_of(references: Collection[Reference], root: Any) -> list[str]:
    """Return the shortest path from `root` to each reference, or "?" if there is none."""
    found: dict[Reference, str] = {}
    queue, seen = deque([("", root)]), set()
    while queue:
        name, node = queue.popleft()
        if isinstance(node, Reference):
            found.setdefault(node, name)
        for key, child in _children(node):
            if isinstance(child, Call | Reference | list | tuple) and id(child) not in seen:
                seen.add(id(child))
                path = name if key is None else f"{name}.{key}" if name else str(key)
                queue.append((path[:_MAX_NAME_CHARS], child))
    return [found.get(reference, "?") for reference in references]


def _children(node: Any) -> Iterator[tuple[str | int | None, Any]]:
    """Yield the key and the node of each child. The key is None if it adds nothing to the name."""
    if isinstance(node, list | tuple):
        yield from enumerate(node)
    if not isinstance(node, Call):
        return
    if node.is_mapping:
        for key, value in zip(node.items[::2], node.items[1::2], strict=False):
            yield None, key
            if isinstance(key, str):
                yield None if key in _MODULE_DICTS else key[:_MAX_NAME_CHARS], value
            else:
                yield key if type(key) is int and key.bit_length() < 64 else "?", value
    else:
        yield from enumerate(node.items)
    yield None, node.function
    yield None, node.state
    is_tensor = isinstance(node.function, Global) and "._rebuild_" in node.function.name
    if is_tensor and isinstance(node.arguments, tuple) and len(node.arguments) < 10:
        yield from ((None, argument) for argument in node.arguments)
    else:
        yield "args", node.arguments
