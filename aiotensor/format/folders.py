"""Choosing which file to open when a URL names a folder."""

import re
from collections.abc import Collection

from aiotensor.core.errors import FormatError, NotFoundError
from aiotensor.format.registry import FORMATS
from aiotensor.format.shards import INDEX_SUFFIX

# A folder is searched by extension alone, so the suffix "pytorch_model.bin" matches any ".bin".
_FORMAT_BY_EXTENSION = {
    suffix.removesuffix(INDEX_SUFFIX).rpartition(".")[2]: format
    for format in FORMATS.values()
    for suffix in format.suffixes
}
# A weights file or shard index that is not hidden. The first group is the format's extension.
_WEIGHTS_NAME = re.compile(rf"[^.].*\.({'|'.join(_FORMAT_BY_EXTENSION)})(\.index(\.\w+)?\.json)?")
# One shard of a checkpoint, such as "model-00001-of-00003.safetensors".
_SHARD_NAME = re.compile(r".*-\d+-of-\d+\b.*")


def usual_names(format_name: str | None) -> list[str]:
    """Return the file names to try, in order, in a folder that cannot be listed.

    If `format_name` is given, the result has only the names of that format.
    """
    formats = sorted(FORMATS.values(), key=lambda format: format.usual_names_rank)
    return [
        name
        for format in formats
        if format_name in (None, format.name)
        for name in format.usual_names
    ]


def choose_file(names: Collection[str], format_name: str | None) -> str:
    """Return the file to open in a folder that has the files `names`.

    If `format_name` is given, files of other formats are ignored. Raises `NotFoundError` if
    there is no candidate, and `FormatError` if several are equally good.
    """
    found = {}
    for name in sorted(names):
        match = _WEIGHTS_NAME.fullmatch(name)
        if match and not _SHARD_NAME.fullmatch(name.removesuffix(".json")):
            format = _FORMAT_BY_EXTENSION[match[1]]
            if format_name in (None, format.name):
                found[name] = format

    usual = usual_names(None)
    candidates = list(found)
    if preferred := [name for name in candidates if found[name].is_preferred_in_folder]:
        candidates = preferred
    elif FORMATS["onnx"] in found.values():
        # A ".bin" file beside an ONNX model may be the model's external data.
        candidates = [name for name in candidates if name in usual or not name.endswith(".bin")]
    choices = [name for name in candidates if name in usual] or candidates

    if not choices:
        raise NotFoundError(f"the folder holds no {format_name or 'weights'} file or shard index")
    if len(choices) > 1:
        raise FormatError(f"the folder holds several checkpoints; name one of {choices[:10]}")
    return choices[0]
