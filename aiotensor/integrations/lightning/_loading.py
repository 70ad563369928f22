"""Reads a checkpoint for Lightning, and `load_from_checkpoint`."""

import io
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import LightningDataModule, LightningModule

import aiotensor
from aiotensor.api.options import StorageOptions
from aiotensor.core.urls import redact
from aiotensor.integrations.lightning._queue import drain_all
from aiotensor.integrations.lightning._values import UnknownObjectError, decode, is_encoded
from aiotensor.pipeline.keys import Keys

_Module = TypeVar("_Module", bound=LightningModule | LightningDataModule)
_HYPERPARAMETER_KEYS = (
    LightningModule.CHECKPOINT_HYPER_PARAMS_KEY,
    LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY,
)
_ALL = "*"  # stands for the names in a container that cannot be created
_ONLY_KNOWN_OBJECTS = (
    "aiotensor runs no pickled code, and finds an enum only if its module has been imported"
)

# The checkpoints that are on their way into Lightning, by their `id`.
_handed_over: dict[int, dict[str, Any]] = {}


def load_from_checkpoint(
    cls: type[_Module],
    url: str | os.PathLike[str],
    /,
    *,
    key: Keys = None,
    storage_options: StorageOptions = None,
    map_location: str | torch.device | None = None,
    **kwargs: Any,
) -> _Module:
    """Create a module from a checkpoint, as `cls.load_from_checkpoint` does.

    It reads the files of `CheckpointIO` and Lightning's own files, and runs no pickled code. It
    first waits for the background saves of this process.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        url: The checkpoint: a local path, or a URL such as `s3://bucket/last.ckpt`.
        key: The key of an encrypted checkpoint. A key for any other file is an error.
        storage_options: Settings for the store. docs/stores.md lists them.
        map_location: The device for the tensors and the module. The default is the CPU.
        **kwargs: Passed to `cls.load_from_checkpoint`: `strict`, `hparams_file`, and
            hyperparameters that replace the stored ones. `weights_only` has no effect.

    Returns:
        An instance of `cls`, with the stored state.

    Raises:
        FormatError: The checkpoint holds an object that only pickled code could create. If it is
            a hyperparameter, pass a value for it.
        AiotensorError: The checkpoint could not be read. `aiotensor.load` lists the errors.

    Example:
        model = load_from_checkpoint(Model, "checkpoints/last.ckpt", key=key, dropout=0.0)
    """
    if not (isinstance(cls, type) and issubclass(cls, LightningModule | LightningDataModule)):
        raise TypeError("cls must be a subclass of LightningModule or of LightningDataModule")
    kwargs.pop("weights_only", None)
    url = os.path.expanduser(url)  # as Lightning and the plugin do
    checkpoint, left_out = restore(read(url, key, storage_options, map_location), url)
    section = cls.CHECKPOINT_HYPER_PARAMS_KEY
    missing = {name: kind for name, kind in left_out.get(section, {}).items() if name not in kwargs}
    # The hyperparameters may all have come from one argument, such as a config.
    is_replaced = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) in kwargs
    if missing and not is_replaced and kwargs.get("hparams_file") is None:
        how = "in hparams_file" if _ALL in missing else "as keyword arguments"
        raise _format_error(
            url,
            f"cannot create the hyperparameters {_describe(missing)}. {_ONLY_KNOWN_OBJECTS}. "
            f"Pass their values to load_from_checkpoint, {how}",
        )

    # Lightning takes only a file for `torch.load`. A real copy would triple the memory, so the file
    # holds just a reference. Its pickle is written here, and has nothing from the stored file.
    file = io.BytesIO()
    torch.save(_Reference(id(checkpoint)), file)
    file.seek(0)
    _handed_over[id(checkpoint)] = checkpoint
    try:
        return cast(_Module, cls.load_from_checkpoint(file, weights_only=False, **kwargs))
    finally:
        del _handed_over[id(checkpoint)]


class _Reference:
    """Unpickles as a checkpoint in `_handed_over`."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[object, ...]:
        return _dereference, (self._number,)


def _dereference(number: int) -> dict[str, Any]:
    return _handed_over[number]


def read(url: str, key: Keys, storage_options: StorageOptions, map_location: object) -> Any:
    """Load the stored tree, once this process has finished its background saves."""
    if not isinstance(map_location, str | torch.device | None):
        raise TypeError("map_location must be a device, such as 'cpu', or None")
    drain_all()
    device = map_location or "cpu"
    return aiotensor.sync.load(url, key=key, storage_options=storage_options, device=device)


def restore(tree: Any, url: str) -> tuple[dict[str, Any], dict[str, dict[str, str]]]:
    """Turn a stored tree into Lightning's checkpoint, which has no placeholders.

    Returns the checkpoint, and `{section: {name: class}}` for the hyperparameters that had to be
    left out. Any other object that cannot be created is a `FormatError`.
    """
    if not isinstance(tree, dict):
        raise _format_error(url, "the file is not a Lightning checkpoint, which is a dict")
    left_out: dict[str, dict[str, str]] = {}
    for section, value in tree.items():
        try:
            tree[section] = decode(value)
        except UnknownObjectError as error:
            if section not in _HYPERPARAMETER_KEYS:
                raise _format_error(
                    url,
                    f"{section!r} holds an object that cannot be created: {error}. "
                    f"{_ONLY_KNOWN_OBJECTS}. If you trust the file, load it with torch.load, "
                    "replace the object by plain values, and save it again",
                ) from None
            tree[section], left_out[section] = _decode_each(value, str(error))
    return tree, left_out


def _decode_each(stored: object, cause: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the hyperparameters that can be created, and `{name: class}` for the others."""
    if not isinstance(stored, dict) or is_encoded(stored):
        return {}, {_ALL: cause}
    values, unknown = {}, {}
    for name, value in stored.items():
        try:
            values[name] = decode(value)
        except UnknownObjectError as error:
            unknown[name] = str(error)
    return values, unknown


def warn_of_left_out(left_out: Collection[Mapping[str, str]], url: str) -> None:
    """Warn of hyperparameters that `restore` left out. A trainer resumes without them."""
    if left_out:
        warnings.warn(
            f"{redact(url)}: the stored hyperparameters {', '.join(map(_describe, left_out))} "
            f"were left out, because {_ONLY_KNOWN_OBJECTS}. The module keeps its own values",
            aiotensor.AiotensorWarning,
            stacklevel=3,
        )


def _describe(unknown: Mapping[str, str]) -> str:
    return ", ".join(f"{name!r} ({kind})" for name, kind in unknown.items())


def _format_error(url: str, message: str) -> aiotensor.FormatError:
    error = aiotensor.FormatError(message)
    error.url = redact(url)
    return error
