"""torchao's convention for storing a quantized weight as plain tensors.

A weight such as `0.weight` is a tensor subclass that wraps several tensors, its parts. They are
stored beside each other as `0._weight_qdata`, `0._weight_scale` and so on. A JSON description names
the class and holds its other attributes.

In a manifest, the entry of each part carries the description in its notes, so that it follows the
part through shards, `root` and conversions. In a safetensors file the descriptions are in the
metadata, by weight name, where torchao's own reader looks for them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from aiotensor.format.manifest import Notes, TensorEntry, TorchaoPart

FEATURE = "torchao"
"""What a native file requires if it has parts of quantized weights."""

_NAMES_KEY = "tensor_names"
_PLAIN_TENSOR = '{"_type": "Tensor"}'


class Weight(NamedTuple):
    """A quantized weight, all of whose parts are present."""

    description: str
    keys: dict[str, str]
    """The stored name of each part, by the part's attribute name."""


class _Description(msgspec.Struct):
    """The one member of a description that can be understood without torchao."""

    parts: list[str] = msgspec.field(name="_tensor_data_names")


def part_key(weight: str, part: str) -> str:
    """Return the name under which a part of `weight` is stored."""
    module, dot, attribute = weight.rpartition(".")
    return f"{module}{dot}_{attribute}_{part}"


def part_of(entry: object) -> TorchaoPart | None:
    """Return the note that makes `entry` a part of a quantized weight, if it has one."""
    return entry.notes.torchao if isinstance(entry, TensorEntry) and entry.notes else None


def without_part(notes: Notes | None) -> Notes | None:
    """Return the rest of an entry's notes, or None if there is nothing else."""
    rest = notes and replace(notes, torchao=None)
    return None if rest == Notes() else rest


def find_weights(mapping: Mapping[Any, object]) -> dict[str, Weight]:
    """Return the quantized weights whose parts are all values of `mapping`, by weight name."""
    found: dict[str, Weight] = {}
    for key, value in mapping.items():
        if (part := part_of(value)) and isinstance(key, str):
            module, dot, last = key.removesuffix(f"_{part.name}").rpartition(".")
            name = f"{module}{dot}{last[1:]}"
            weight = found.setdefault(name, Weight(part.description, {}))
            if part_key(name, part.name) == key and weight.description == part.description:
                weight.keys[part.name] = key
    return {
        name: weight
        for name, weight in found.items()
        if name not in mapping and weight.keys and _part_names(weight.description) == {*weight.keys}
    }


def _decode(text: str | None, schema: Any) -> Any:
    """Return JSON text as `schema`, or None if it is something else, such as a user's own note."""
    try:
        return msgspec.json.decode(text or "", type=schema)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None


def _part_names(description: str | None) -> set[str]:
    decoded = _decode(description, _Description)
    return set(decoded.parts) if decoded else set()


def _listed_names(metadata: Mapping[str, str]) -> list[str]:
    return _decode(metadata.get(_NAMES_KEY), list[str]) or []


def note_parts(metadata: Mapping[str, str], entries: dict[str, TensorEntry]) -> bool:
    """Mark the entries that safetensors metadata describes as parts. Return True if there are any.

    `entries` is changed in place. It may be one shard, and so hold only some parts of a weight.
    """
    has_parts = False
    for name in dict.fromkeys(_listed_names(metadata)):
        for part in _part_names(metadata.get(name)):
            if entry := entries.get(key := part_key(name, part)):
                notes = replace(entry.notes or Notes(), torchao=TorchaoPart(part, metadata[name]))
                entries[key] = replace(entry, notes=notes)
                has_parts = True
    return has_parts


def safetensors_metadata(
    metadata: Mapping[str, str], entries: Mapping[str, TensorEntry]
) -> Mapping[str, str]:
    """Return `metadata` with torchao's description of `entries`, if some are quantized weights."""
    weights = find_weights(entries)
    if not weights:
        return metadata
    # A conversion copies the source's descriptions, which may have other names by now.
    listed = _listed_names(metadata)
    outdated = {_NAMES_KEY, *listed} if listed else set()
    kept = {key: text for key, text in metadata.items() if key not in outdated}
    weight_names = {key: name for name, weight in weights.items() for key in weight.keys.values()}
    described = {
        name: weights[name].description if name in weights else _PLAIN_TENSOR
        for name in (weight_names.get(key, key) for key in entries)
    }
    for name in [*described, _NAMES_KEY]:
        if name in kept:
            raise ValueError(f"the metadata key {name!r} is needed to describe torchao's weights")
    for name in described.keys() & {_NAMES_KEY, "format"}:
        raise ValueError(f"the name {name!r} is taken in safetensors that hold torchao's weights")
    return {**kept, **described, _NAMES_KEY: msgspec.json.encode(list(described)).decode()}


def stray_parts(entries: Mapping[str, TensorEntry]) -> list[str]:
    """Return the names of the parts that do not make up a whole weight under these names."""
    whole = {key for weight in find_weights(entries).values() for key in weight.keys.values()}
    return [name for name, entry in entries.items() if part_of(entry) and name not in whole]
