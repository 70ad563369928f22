"""Tensors' notes as one entry of the metadata, for formats that have no place for them."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from aiotensor.core.errors import FormatError
from aiotensor.format.manifest import Notes, TensorEntry

_KEY = "aiotensor.notes"


def into_metadata(metadata: Mapping[str, str], notes: Mapping[str, Notes | None]) -> dict[str, str]:
    if _KEY in metadata:
        raise ValueError(f"the metadata key {_KEY!r} is reserved")
    kept = {name: one for name, one in notes.items() if one}
    extra = {_KEY: msgspec.json.encode(kept).decode()} if kept else {}
    return dict(sorted(metadata.items())) | extra


def from_metadata(metadata: dict[str, str], entries: dict[str, TensorEntry]) -> None:
    """Move them out of `metadata`, onto `entries`."""
    try:
        notes = msgspec.json.decode(metadata.pop(_KEY, "{}"), type=dict[str, Notes])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        raise FormatError(f"the metadata entry {_KEY!r} is damaged") from None
    for name in notes.keys() & entries.keys():
        entries[name] = replace(entries[name], notes=notes[name])
