"""The JSON index of a sharded checkpoint, such as `model.safetensors.index.json`.

The index is Hugging Face's convention. Its `weight_map` maps each tensor's name to the file that
holds the tensor. The shards can be in any format.
"""

import json
import re
from collections.abc import Collection, Mapping

from aiotensor.core.errors import FormatError, NotFoundError
from aiotensor.format import limits, tree
from aiotensor.format.encoding import BytesEncoder
from aiotensor.format.manifest import Manifest, TensorEntry
from aiotensor.format.parsing import ObjectInfo, Parser, Shards, Span, load_json_object

INDEX_SUFFIX = ".index.json"
USUAL_NAMES = {
    "model.safetensors.index.json": "safetensors",
    "model.safetensors": "safetensors",
    "model.aiot": "aiot",
    "pytorch_model.bin.index.json": "pytorch",
    "pytorch_model.bin": "pytorch",
}
"""What to try in a folder that cannot be listed."""

_FORMAT_OF = {
    "aiot": "aiot", "safetensors": "safetensors",
    "bin": "pytorch", "pt": "pytorch", "pth": "pytorch",
    "tensors": "tensorizer", "bpk": "burnpack", "params": "tvm", "onnx": "onnx",
}  # fmt: skip
_WEIGHTS = re.compile(rf"[^.].*\.({'|'.join(_FORMAT_OF)})(\.index(\.\w+)?\.json)?")
_SHARD = re.compile(r".*-\d+-of-\d+\b.*")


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
    return _merge(weight_map, (yield Shards(sorted(set(weight_map.values())))))


def _merge(weight_map: Mapping[str, str], shards: Mapping[str, Manifest]) -> Manifest:
    """Return one manifest with the tensors that the index lists, each from the shard it names."""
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


def choose(names: Collection[str], only: str | None) -> str:
    """The file that stands for a folder with these files in it."""
    matches = filter(None, map(_WEIGHTS.fullmatch, sorted(names)))
    found = {
        match[0]: _FORMAT_OF[match[1]]
        for match in matches
        if only in (None, _FORMAT_OF[match[1]])
        and not _SHARD.fullmatch(match[0].removesuffix(".json"))
    }
    # A repository often has the same weights in older formats too, and other pickles.
    modern = [name for name, format in found.items() if format in ("aiot", "safetensors")]
    if "onnx" in found.values():  # its data may end in .bin
        found = {n: format for n, format in found.items() if n in USUAL_NAMES or n[-4:] != ".bin"}
    choices = [name for name in modern or found if name in USUAL_NAMES] or modern or list(found)
    if not choices:
        raise NotFoundError(f"the folder holds no {only or 'weights'} file or shard index")
    if len(choices) > 1:
        raise FormatError(f"the folder holds several checkpoints; name one of {choices[:10]}")
    return choices[0]
