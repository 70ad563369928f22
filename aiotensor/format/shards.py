"""The JSON index of a sharded checkpoint, such as `model.safetensors.index.json`.

The index is Hugging Face's convention. Its `weight_map` maps each tensor's name to the file that
holds the tensor. The shards can be in any format.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import replace

from aiotensor.core.errors import FormatError
from aiotensor.core.warnings import list_names
from aiotensor.format import limits, tree
from aiotensor.format.encoding import BytesEncoder
from aiotensor.format.manifest import Manifest, Skipped, TensorEntry
from aiotensor.format.parsing import ObjectInfo, Parser, Shards, Span, load_json_object

INDEX_SUFFIX = ".index.json"


def looks_like(head: bytes) -> bool:
    """Return True if `head` starts a JSON object, in any encoding that `json` accepts."""
    return head.decode(json.detect_encoding(head), "replace").lstrip().startswith("{")


def parse(stored: ObjectInfo) -> Parser:
    limits.check("the shard index's size", stored.size, limits.JSON_NBYTES)
    text = yield Span(0, stored.size)
    weight_map = load_json_object(text, "the shard index").get("weight_map")
    if not isinstance(weight_map, dict):
        raise FormatError("this is JSON, but not a shard index: it has no weight_map")
    limits.check("the tensor count", len(weight_map), limits.TENSORS)
    if not weight_map or not all(isinstance(file, str) for file in weight_map.values()):
        raise FormatError("the weight_map is empty, or holds something other than file names")
    files = sorted(set(weight_map.values()))
    return _merge(weight_map, (yield Shards(files, weight_map=weight_map)))


def _merge(weight_map: Mapping[str, str], shards: Mapping[str, Manifest]) -> Manifest:
    """Return one manifest with the tensors that the index lists, each from the shard it names.

    The tensors of a shard that was not opened are left out.
    """
    listed, weight_map = weight_map, {n: file for n, file in weight_map.items() if file in shards}
    contents = {}
    skipped: list[Skipped] = []
    unlisted: dict[str, str] = {}
    for file, shard in shards.items():
        # The index may name a leaf by its flat name, or any value by its top-level key.
        top_level = shard.tree if isinstance(shard.tree, dict) else {}
        contents[file] = dict(tree.leaves(shard.tree)) | top_level
        rest = {key: value for key, value in top_level.items() if key not in listed}
        for name, leaf in tree.leaves(rest if top_level else shard.tree):
            if isinstance(leaf, TensorEntry) and name not in listed:
                unlisted[name] = file
        skipped += [
            group if group.names else replace(group, what=f"{group.what} in {file!r}")
            for group in shard.skipped
        ]
    _check_present(weight_map, contents)
    if unlisted:
        files = list_names(list(dict.fromkeys(unlisted.values())))
        advice = f"add them to the index's weight_map, or load {files} directly"
        skipped.append(Skipped("the unlisted tensors", advice, list(unlisted)))
    entries = {name: contents[file][name] for name, file in weight_map.items()}
    metadata = {key: text for shard in shards.values() for key, text in shard.metadata.items()}
    reasons = (
        f"of shard {file!r}, {shard.unverifiable}"
        for file, shard in shards.items()
        if shard.unverifiable
    )
    return Manifest(
        next(iter(shards.values())).format,
        entries,
        metadata,
        unverifiable=next(reasons, None),
        omitted=[what for shard in shards.values() for what in shard.omitted],
        skipped=skipped,
        has_torchao_parts=any(shard.has_torchao_parts for shard in shards.values()),
        names_beside=next(iter(shards.values())).names_beside,
    )


def _check_present(weight_map: Mapping[str, str], contents: Mapping[str, Container[str]]) -> None:
    """Raise if a shard lacks a tensor that the index lists, which may be a weight that is lost."""
    absent = [name for name, file in weight_map.items() if name not in contents[file]]
    if not absent:
        return
    name = absent[0]
    if holder := next((file for file, names in contents.items() if name in names), None):
        advice = f"it is in {holder!r}, so correct the index's weight_map"
    else:
        advice = f"to load the rest, remove {list_names(absent)} from the index's weight_map"
    raise FormatError(
        f"tensor {name!r} is not in shard {weight_map[name]!r}, though the index says so; {advice}"
    )


def encode_index(shards: Mapping[str, Mapping[str, TensorEntry]]) -> BytesEncoder:
    """Return the index file for `shards`, which maps file names to the tensors in each file."""
    total = sum(entry.nbytes for shard in shards.values() for entry in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    text = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    limits.check("the shard index's size", len(text), limits.JSON_NBYTES)
    return BytesEncoder(text.encode())
