"""Naming the tensors of a pickle that are not in its tree, so that a call can warn of them."""

from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from aiotensor.format.pytorch.pickles import Call, Reference

_MAX_NAME_CHARS = 200
MODULE_DICTS = ("_parameters", "_buffers", "_modules")
"""The dicts in which a module keeps its tensors and submodules. They are no part of the names."""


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
                yield None if key in MODULE_DICTS else key[:_MAX_NAME_CHARS], value
            else:
                yield key if type(key) is int and key.bit_length() < 64 else "?", value
    else:
        yield from enumerate(node.items)
    yield None, node.function
    yield None, node.state
    match node.name, node.arguments:
        case "torch._tensor._rebuild_from_type_v2", (_, _, tuple(arguments), state):
            yield from ((None, child) for child in (*arguments[:10], state))
        case str(name), arguments if "._rebuild_" in name and len(arguments) < 10:
            yield from ((None, argument) for argument in arguments)
        case _:
            yield "args", node.arguments
