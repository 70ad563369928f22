"""Choosing which file to open when a URL names a folder.

Trainers and hubs leave other files beside the weights: the optimizer's state, pickled arguments,
the same weights in older formats or other precisions. Loading one of those in place of the weights
would look like a success, so a choice that is in doubt is an error or a warning.
"""

import re
from collections.abc import Collection

from aiotensor.core.errors import FormatError, NotFoundError
from aiotensor.core.warnings import list_names, warn
from aiotensor.format.dcp.reader import FIRST_RANK_INDEX_NAME, INDEX_NAME
from aiotensor.format.encoding import is_generated_name

_FORMAT_BY_EXTENSION = {
    "aiot": "aiot", "safetensors": "safetensors", "bpk": "burnpack", "onnx": "onnx",
    "pt": "pytorch", "pth": "pytorch", "bin": "pytorch", "tensors": "tensorizer", "params": "tvm",
    "ckpt": "pytorch", "pth.tar": "pytorch", "gguf": "gguf",
}  # fmt: skip
# A weights file or shard index that is not hidden. The groups are its stem and its extension.
_WEIGHTS_NAME = re.compile(
    rf"([^.].*)\.({'|'.join(map(re.escape, _FORMAT_BY_EXTENSION))})(?:\.index(?:\.\w+)?\.json)?"
)
# One shard of a checkpoint, such as "model-00001-of-00003.safetensors".
_SHARD_NAME = re.compile(r".*-(\d+)-of-(\d+)\b.*")
# The stems of the files that are saved beside the weights, and are not the weights.
_SIDE_FILE = re.compile(
    r"""
    (   training_args | args | (.*[._-])? (optimizer | optim | scheduler) (_states?)?
      | scaler | sampler | rng_state | random_states | dl_state_dict
      | (.*[._-])? (de)?tokenizer
    ) ([._-]? \d+)? ([._-]of[._-]\d+)?
    | (rank\d+-of-\d+-)? (optimizer | rng_state) .* | (optim | extra_state)_world_size_.*
    """,
    re.VERBOSE | re.IGNORECASE,
)
# llama.cpp keeps a model's vision projector and its importance matrix in files of their own.
_GGUF_SIDE_FILE = re.compile(r"mmproj|(^|[._-])imatrix$", re.IGNORECASE)

_MAIN_NAMES = ("model.safetensors.index.json", "model.safetensors", "model.aiot")
_PYTORCH_NAMES = ("pytorch_model.bin.index.json", "pytorch_model.bin")
_DCP_NAMES = (INDEX_NAME, FIRST_RANK_INDEX_NAME)
# What diffusers and PEFT call their weights.
_LIBRARY_NAMES = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
)
_LIBRARY_PYTORCH_NAMES = ("diffusion_pytorch_model.bin", "adapter_model.bin")
_MODEL_NAME = re.compile(r"(model|weights|consolidated)\.")
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|step|epoch|global_step|iter)[_-]?\d+")


def usual_names(format_name: str | None) -> list[str]:
    """Return the file names to try, in order, in a folder that cannot be listed.

    If `format_name` is given, the result has only the names of that format.
    """
    names = (*_MAIN_NAMES, *_PYTORCH_NAMES, *_LIBRARY_NAMES, *_DCP_NAMES, *_LIBRARY_PYTORCH_NAMES)
    return [name for name in names if format_name in (None, format_of(name))]


def format_of(name: str) -> str | None:
    """Return the format that a file's name suggests, or None if it is not a name for weights."""
    if name in _DCP_NAMES:
        return "dcp"
    match = _WEIGHTS_NAME.fullmatch(name)
    return _FORMAT_BY_EXTENSION[match[2]] if match else None


def choose_file(names: Collection[str], format_name: str | None) -> str:
    """Return the file to open in a folder that has the files `names`.

    If `format_name` is given, files of other formats are ignored. Raises `NotFoundError` if
    there is no candidate, and `FormatError` if several are equally good.
    """
    has_dcp_data = format_name in (None, "dcp") and any(n.endswith(".distcp") for n in names)
    files, shards, side_files = [], [], []
    for name in sorted(names):
        match = _WEIGHTS_NAME.fullmatch(name)
        if not match or format_name not in (None, _FORMAT_BY_EXTENSION[match[2]]):
            continue
        stem, extension = match.groups()
        if (
            _SIDE_FILE.fullmatch(stem)
            or (extension == "gguf" and _GGUF_SIDE_FILE.search(stem))
            or (has_dcp_data and name == "common.pt")  # Megatron's settings
        ):
            side_files.append(name)
        elif _SHARD_NAME.fullmatch(name.removesuffix(".json")):
            shards.append(name)
        else:
            files.append(name)
    formats = set(map(format_of, files))
    files += [name for name in shards if _opens_all_shards(name, formats)]
    orphans = _without_index([name for name in shards if name not in files], files)

    # A model repository often has the same weights in older formats too.
    preferred = _preferred(files)
    if choices := [name for name in preferred if name in _MAIN_NAMES]:
        return _only(choices)
    if preferred:
        choice = _only([name for name in preferred if name in _LIBRARY_NAMES] or preferred)
    elif choices := [name for name in files if name in _PYTORCH_NAMES]:
        return _only(choices)
    elif has_dcp_data and (not files or _prefers_dcp(names, files)):
        return _dcp_index(names)
    elif files:
        choice = _only(_other_candidates(files))
    elif orphans:
        raise NotFoundError(
            f"the folder holds no index of the shards {list_names(orphans)}; fetch the index or "
            "the first shard, finish the save that was writing them, or load each shard by name"
        )
    else:
        return _only_side_file(names, format_name, side_files)
    rivals = [f"the shards {list_names(orphans)}, which have no index"] if orphans else []
    rivals += ["a distributed checkpoint's .distcp files"] if has_dcp_data else []
    if rivals:
        warn(
            f"the folder's {choice!r} was chosen over {' and '.join(rivals)}; "
            "name the file that you mean"
        )
    return choice


def checkpoints_among(names: Collection[str]) -> list[str]:
    """Return the names that are to be opened to load each checkpoint of a folder."""
    weights = [name for name in names if format_of(name) and name not in _DCP_NAMES]
    shards = [name for name in weights if _SHARD_NAME.fullmatch(name.removesuffix(".json"))]
    files = sorted({*weights} - {*shards})
    formats = set(map(format_of, files))
    files += [name for name in shards if _opens_all_shards(name, formats)]
    if any(name.endswith(".distcp") for name in names):
        files += [name for name in _DCP_NAMES if name in names][:1]
    return files


def _preferred(files: list[str]) -> list[str]:
    return [name for name in files if format_of(name) in ("safetensors", "aiot")]


def _opens_all_shards(name: str, unnumbered_formats: Collection[str | None]) -> bool:
    """Return True for a numbered file that is the one to open to get its whole checkpoint."""
    match = _SHARD_NAME.fullmatch(name)
    assert match
    if name.endswith(".gguf"):
        return 1 in (int(match[1]), int(match[2]))
    is_whole = int(match[2]) == 1 and not is_generated_name(name)
    return is_whole and format_of(name) not in unnumbered_formats


def _prefers_dcp(names: Collection[str], files: list[str]) -> bool:
    """Return True if a distributed checkpoint is whole, and none of `files` is named as a model."""
    has_index = any(name in names for name in _DCP_NAMES)
    return has_index and not any(map(_MODEL_NAME.match, files))


def _only_side_file(names: Collection[str], format_name: str | None, side_files: list[str]) -> str:
    """Return the side file that has a folder to itself, as an image tokenizer's weights may."""
    choices = _preferred(side_files) or side_files
    # A trainer writes its arguments even into a folder that gets no weights.
    if len(choices) != 1 or choices[0] == "training_args.bin":
        raise NotFoundError(_why_nothing(names, format_name, side_files))
    warn(
        f"the folder's {choices[0]!r} was chosen for lack of other weights, but such a file "
        "usually does not hold the model; name the file if you mean it"
    )
    return choices[0]


def _without_index(shards: list[str], files: list[str]) -> list[str]:
    """Return the shards that none of `files` can stand for, except those of a killed save."""
    indexed = {format_of(n) for n in files if n.endswith(".json") or _SHARD_NAME.fullmatch(n)}
    return [n for n in shards if format_of(n) not in indexed and not is_generated_name(n)]


def _dcp_index(names: Collection[str]) -> str:
    for name in _DCP_NAMES:
        if name in names:
            return name
    raise NotFoundError(
        f"the folder has .distcp files but no {INDEX_NAME}; the save did not finish, or a copy "
        "of the folder left out this hidden file"
    )


def _other_candidates(files: list[str]) -> list[str]:
    """Return the best of the files, none of which has a preferred format."""
    if any(format_of(name) == "onnx" for name in files):
        # A ".bin" file beside an ONNX model may be the model's external data.
        files = [name for name in files if not name.endswith(".bin")]
    if usual := [name for name in files if name in _LIBRARY_PYTORCH_NAMES]:
        return usual
    if any(re.search(r"zero_pp_rank_\d+_mp_rank_\d+_model_states", name) for name in files):
        raise FormatError(
            "the folder holds a DeepSpeed ZeRO-3 checkpoint, whose weights are spread over the "
            "optimizer's files; join them with DeepSpeed's zero_to_fp32.py"
        )
    # These are usually a training state or a quantized copy, if there is anything else.
    return [name for name in files if not name.endswith((".ckpt", ".tar", ".gguf"))] or files


def _only(choices: list[str]) -> str:
    if len(choices) > 1:
        raise FormatError(f"the folder holds several checkpoints; name one of {choices[:10]}")
    return choices[0]


def _why_nothing(names: Collection[str], format_name: str | None, side_files: list[str]) -> str:
    message = f"the folder holds no {format_name or 'weights'} file or shard index"
    if "model_index.json" in names:
        return f"{message}; it is a diffusers pipeline, so name a subfolder such as 'unet' or 'vae'"
    if subfolders := sorted(filter(_CHECKPOINT_FOLDER.fullmatch, names)):
        return f"{message}; name one of its subfolders {list_names(subfolders)}"
    if side_files:
        return f"{message}; to load one of {list_names(side_files)}, name the file"
    return message
