"""JSON objects from files that may lie."""

import json
from collections.abc import Callable
from typing import Any

from aiotensor.core.errors import FormatError, LimitError


def load_object(
    data: bytes, what: str, compact: Callable[[dict[str, Any]], Any] = lambda members: members
) -> dict[str, Any]:
    """Decode an object, refusing repeated keys. `compact` may replace any object within."""

    # Being Python code, the hook also lets the loop take the GIL during a long header.
    def build(pairs: list[tuple[str, Any]]) -> Any:
        members = dict(pairs)
        if len(members) != len(pairs):
            raise FormatError(f"{what} has a key twice")
        return compact(members)

    try:
        value = json.loads(data, object_pairs_hook=build)
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{what} is not a JSON object")
    return value
