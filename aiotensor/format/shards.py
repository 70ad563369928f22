"""The JSON index of a sharded checkpoint, such as `model.safetensors.index.json`.

The index is Hugging Face's convention. Its `weight_map` maps each tensor's name to the file that
holds the tensor. The shards can be in any format.
"""

import json
from collections.abc import Mapping

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, tree
from aiotensor.format.encoding import BytesEncoder
from aiotensor.format.manifest import Manifest, TensorEntry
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
    weight_map = {name: file for name, file in weight_map.items() if file in shards}
    contents = {}
    for file, shard in shards.items():
        # The index may name a leaf by its flat name, or any value by its top-level key.
        top_level = shard.tree if isinstance(shard.tree, dict) else {}
        contents[file] = dict(tree.leaves(shard.tree)) | top_level
    for name, file in weight_map.items():
        if name not in contents[file]:
            raise FormatError(f"tensor {name!r} is not in shard {file!r}")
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
    )


def encode_index(shards: Mapping[str, Mapping[str, TensorEntry]]) -> BytesEncoder:
    """Return the index file for `shards`, which maps file names to the tensors in each file."""
    total = sum(entry.nbytes for shard in shards.values() for entry in shard.values())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    text = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    limits.check("the shard index's size", len(text), limits.JSON_NBYTES)
    return BytesEncoder(text.encode())
