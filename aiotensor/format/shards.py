"""Checkpoints of several files: the shard index, and which file of a folder to open."""

import json
import re
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass

from aiotensor._errors import FormatError, NotFoundError
from aiotensor.format import limits, strict_json, tree
from aiotensor.format.manifest import Manifest, Span, Stored, TensorEntry

USUAL_NAMES = ("model.safetensors.index.json", "model.safetensors", "model.aiot")
"""What to try in a folder that cannot be listed."""

_WEIGHTS = re.compile(r"[^.].*\.(aiot|safetensors)(\.index(\.\w+)?\.json)?")
_SHARD = re.compile(r".*-\d+-of-\d+\b.*")


@dataclass(frozen=True)
class ShardIndex:
    weight_map: dict[str, str]

    @property
    def files(self) -> list[str]:
        return sorted(set(self.weight_map.values()))

    def merge(self, shards: Mapping[str, Manifest]) -> Manifest:
        """One manifest of the tensors that the index lists, each from the shard it names."""
        held = {file: dict(tree.leaves(shard.tree)) for file, shard in shards.items()}
        entries = {name: held[file].get(name) for name, file in self.weight_map.items()}
        for name, entry in entries.items():
            if not isinstance(entry, TensorEntry):
                raise FormatError(f"tensor {name!r} is not in shard {self.weight_map[name]!r}")
        metadata = {key: text for shard in shards.values() for key, text in shard.metadata.items()}
        reasons = (
            f"of shard {file!r}, {shard.unverifiable}"
            for file, shard in shards.items()
            if shard.unverifiable
        )
        return Manifest(
            shards[self.files[0]].format, entries, metadata, unverifiable=next(reasons, None)
        )


def looks_like(head: bytes) -> bool:
    return head.decode(json.detect_encoding(head), "replace").lstrip().startswith("{")


def parse(stored: Stored) -> Generator[Span, bytes, ShardIndex]:
    limits.check("the shard index's size", stored.size, limits.JSON_NBYTES)
    text = yield Span(0, stored.size)
    weight_map = strict_json.load_object(text, "the shard index").get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise FormatError("this is JSON, but not a shard index: it has no weight_map")
    limits.check("the tensor count", len(weight_map), limits.TENSORS)
    if not all(isinstance(file, str) for file in weight_map.values()):
        raise FormatError("the weight_map holds something other than file names")
    index = ShardIndex(weight_map)
    limits.check("the shard count", len(index.files), limits.SHARDS)
    for file in index.files:
        check_relative(file)
    return index


def check_relative(name: str) -> None:
    """Refuse a file name that could lead out of the checkpoint's folder."""
    if {"", ".."} & set(name.split("/")) or "\\" in name or not name.isprintable():
        raise FormatError(f"the file name {name[:200]!r} is not a path within the folder")


def choose(names: Collection[str]) -> str:
    """The file that stands for a folder with these files in it."""
    found = sorted(
        name
        for name in names
        if _WEIGHTS.fullmatch(name) and not _SHARD.fullmatch(name.removesuffix(".json"))
    )
    choices = [name for name in found if name in USUAL_NAMES] or found
    if not choices:
        raise NotFoundError("the folder holds no .aiot file, .safetensors file or shard index")
    if len(choices) > 1:
        raise FormatError(f"the folder holds several checkpoints; name one of {choices[:10]}")
    return choices[0]
