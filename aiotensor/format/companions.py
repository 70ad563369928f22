"""Companion files: the config, the tokenizer and whatever else makes weights a whole model.

An .aiot file holds them as data. In every other format they are the files beside the weights. This
module has the rules for their names, and decides which of a folder's files are companions.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import msgspec

from aiotensor.core.errors import FormatError
from aiotensor.format import folders, limits
from aiotensor.format.manifest import Manifest
from aiotensor.format.parsing import check_relative

FEATURE = "files"
"""What an .aiot file with companion files requires."""

# A safetensors file lists the files that were saved beside it, for stores that cannot list.
_NAMES_KEY = "aiotensor.files"

CONFIG_NAMES = ("config.json", "adapter_config.json", "tokenizer_config.json")
"""A folder that cannot be listed is taken for a model's if it has one of these."""
USUAL_NAMES = (
    *CONFIG_NAMES, "added_tokens.json", "bpe.codes", "chat_template.jinja", "chat_template.json",
    "generation_config.json", "hf_quant_config.json", "merges.txt", "normalizer.json",
    "preprocessor_config.json", "processor_config.json", "quantize_config.json",
    "sentencepiece.bpe.model", "source.spm", "special_tokens_map.json", "spiece.model", "spm.model",
    "target.spm", "tekken.json", "tokenizer.json", "tokenizer.model",
    "video_preprocessor_config.json", "vocab.json", "vocab.txt",
)  # fmt: skip

# transformers keeps further chat templates in a subfolder, and sentence-transformers each layer
# after the first. Other subfolders hold exports, earlier checkpoints, logs or training data.
_MODEL_SUBFOLDER = re.compile(r"additional_chat_templates|\d+_[A-Z]\w*")
# Weights in the formats that aiotensor does not read, and the data files of those that it does.
_OTHER_WEIGHTS = re.compile(
    r".*\.(h5|hdf5|keras|msgpack|ot|tflite|mlmodel|pb|nemo|engine|ggml|distcp|pte|pt2|pdparams"
    r"|onnx[._]data(_\d+)?|ckpt\.(index|meta|data-.*))(\.index\.json)?"
    r"|openvino_.*\.xml|params_shard_\d+.*"
)


class _Names(msgspec.Struct):
    """The value of `_NAMES_KEY`. It is an object, because torchao fails on any other JSON."""

    names: list[str]


def check_names(names: Collection[str]) -> None:
    """Raise `FormatError` unless all of `names` can be files of one folder."""
    limits.check("the number of companion files", len(names), limits.FILES)
    for name in names:
        check_relative(name)
        parts = name.split("/")
        if "." in parts:
            raise FormatError(f"the file name {name[:200]!r} has a '.' between its slashes")
        limits.check("the length of a file's path", len(name.encode()), limits.PATH_NBYTES)
        longest = max(len(part.encode()) for part in parts)
        limits.check("the length of a file's name", longest, limits.FILE_NAME_NBYTES)
    unique = set(names)
    if len(unique) < len(names):
        raise FormatError("two companion files have the same name")
    for name in names:
        for slash in re.finditer("/", name):
            if (folder := name[: slash.start()]) in unique:
                raise FormatError(f"{folder[:200]!r} is the name of a file and of a folder")


def check_total(nbytes: int) -> None:
    limits.check("the total size of the companion files", nbytes, limits.FILES_NBYTES)


def is_model_subfolder(name: str) -> bool:
    """Return True if all the files in the subfolder `name` belong to the model, weights too."""
    return bool(_MODEL_SUBFOLDER.fullmatch(name))


def is_plain_name(name: str) -> bool:
    """Return True if `name` is a valid name, and neither it nor a folder of it is hidden."""
    try:
        check_names([name])
    except FormatError:
        return False
    return not any(part.startswith(".") for part in name.split("/"))


def is_companion(name: str) -> bool:
    """Return True if a file of this name, beside the weights, is not hidden and not weights."""
    is_weights = folders.format_of(name) or _OTHER_WEIGHTS.fullmatch(name)
    return is_plain_name(name) and not is_weights


def metadata_with_names(metadata: Mapping[str, str], names: Collection[str]) -> Mapping[str, str]:
    """Return a safetensors file's metadata, with an entry for the `names` if there are any."""
    if _NAMES_KEY in metadata:
        raise ValueError(f"the metadata key {_NAMES_KEY!r} is reserved")
    extra = {_NAMES_KEY: msgspec.json.encode(_Names(sorted(names))).decode()} if names else {}
    return {**metadata, **extra}


def with_names_from_metadata(manifest: Manifest) -> Manifest:
    """Move the entry that `metadata_with_names` added to `Manifest.names_beside`."""
    if _NAMES_KEY not in manifest.metadata:
        return manifest
    metadata = dict(manifest.metadata)
    try:
        names = msgspec.json.decode(metadata.pop(_NAMES_KEY), type=_Names).names
    except (msgspec.MsgspecError, UnicodeError):
        raise FormatError(f"the metadata entry {_NAMES_KEY!r} is damaged") from None
    check_names(names)
    return replace(manifest, metadata=metadata, names_beside=names)
