"""Shows a checkpoint's tensors as a table, and its plain values in short.

Everything here comes from the manifest, so nothing is fetched and torch is not imported. A file can
have any number of names and values, of any length and with any characters, so they are cut.
"""

import html
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from aiotensor.core.sizes import format_size
from aiotensor.core.urls import printable
from aiotensor.format import plain_values
from aiotensor.format.composite import Composite, Opaque, holds_tensors
from aiotensor.format.manifest import TensorInfo, Tree

COLUMNS = ("name", "dtype", "shape", "size")
_MAX_COLUMN_WIDTH = 100
_MAX_ROWS = 40
_MAX_VALUES = 100
_MAX_CHARS = 200
_MAX_ITEMS = 8
_MAX_INTEGER_BITS = 256
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")


def tensor_row(name: str, info: TensorInfo) -> tuple[str, ...]:
    """Return the cells of `COLUMNS` for one tensor, with control characters escaped."""
    dtype = f"{info.dtype} (raw {printable(info.raw_dtype)})" if info.raw_dtype else info.dtype
    raw_shape = "" if info.raw_shape is None else f" (raw {list(info.raw_shape)})"
    return printable(name), dtype, f"{list(info.shape)}{raw_shape}", format_size(info.nbytes)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a line for each row. The last column is aligned to the right."""
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    for *cells, size in rows:
        yield "  ".join([*map(str.ljust, cells, widths), size.rjust(widths[-1])])


class Table:
    """The first tensors of a checkpoint, under a title with the totals of all of them."""

    def __init__(self, label: str, tensors: Mapping[str, TensorInfo]) -> None:
        size = format_size(sum(info.nbytes for info in tensors.values()))
        noun = "tensor" if len(tensors) == 1 else "tensors"
        self._title = f"{printable(label)}: {len(tensors):,} {noun}, {size}"
        self._rows = [
            [_cut(cell) for cell in tensor_row(_cut(name), info)]
            for name, info in islice(tensors.items(), _MAX_ROWS)
        ]
        left_out = len(tensors) - len(self._rows)
        self._notes = [f"... and {left_out:,} more, which .tensors lists"] if left_out else []

    def as_text(self) -> str:
        lines = aligned([COLUMNS, *self._rows]) if self._rows else ()
        return "\n".join([self._title, *lines, *self._notes])

    def as_html(self) -> str:
        head = _html_row("th", COLUMNS)
        body = "".join(_html_row("td", row) for row in self._rows)
        notes = "".join(f"<p>{note}</p>" for note in self._notes)
        return (
            f"<div><p>{_html_text(self._title)}</p>"
            f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )


def _html_row(tag: str, cells: Sequence[str]) -> str:
    joined = "".join(f'<{tag} style="text-align:left">{_html_text(cell)}</{tag}>' for cell in cells)
    return f"<tr>{joined}</tr>"


def _html_text(text: str) -> str:
    # Notebooks typeset text between dollar signs as a formula, except inside <code>.
    return f"<code>{html.escape(text)}</code>"


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_CHARS else f"{text[:_MAX_CHARS]}..."


def summarize_values(tree: Tree) -> tuple[dict[str, Any], int]:
    """Return the values that are not tensors by flat name, and how many more there are.

    The values fit JSON. The least nested come first, so that the many settings of an optimizer
    cannot crowd out a step count.
    """
    values: dict[str, Any] = {}
    count = 0
    pending: deque[tuple[str, Tree]] = deque([("", tree)])
    while pending:
        prefix, node = pending.popleft()
        if (members := _members(node)) is not None:
            pending += ((f"{prefix}{key}.", child) for key, child in members)
        elif not holds_tensors(node):
            count += 1
            if len(values) < _MAX_VALUES:
                values.setdefault(_cut(prefix[:-1]), _summarize(node))
    return values, count - len(values)


def _members(node: Tree) -> Iterator[tuple[object, Tree]] | None:
    """Return what a container holds, or None for one value. A list of numbers is one value."""
    if isinstance(node, Composite) and not isinstance(node, Opaque) and node.type in _NAMESPACES:
        node = node.parts
    if isinstance(node, dict):
        return iter(node.items())
    if isinstance(node, list | tuple):
        is_nested = any(isinstance(item, dict | list | tuple) for item in node)
        return enumerate(node) if is_nested or holds_tensors(node) else None
    return None


def _summarize(value: Tree) -> Any:
    if isinstance(value, Composite) and value.type == "numpy.scalar":
        with suppress(*plain_values.MALFORMED):
            scalar: Any = plain_values.BUILDERS[value.type](value.parts)
            value = scalar.item() if scalar.dtype.kind in "biuf" else value
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)  # JSON has no such numbers, so they become text
        case int() if value.bit_length() > _MAX_INTEGER_BITS:
            return f"<integer of {value.bit_length():,} bits>"
        case None | int() | float():
            return value
        case bytes():
            return f"<{len(value):,} bytes>"
        case list() | tuple() if len(value) > _MAX_ITEMS:
            return f"<{len(value):,} items>"
        case list() | tuple():
            return [_summarize(item) for item in value]
    return _cut(str(value))
