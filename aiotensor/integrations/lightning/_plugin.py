"""`CheckpointIO`, the plugin through which a trainer saves, loads and removes checkpoints."""

import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import fsspec
from lightning.pytorch import plugins

import aiotensor
from aiotensor.api.options import StorageOptions
from aiotensor.core.urls import redact, scheme_of
from aiotensor.integrations.lightning import _loading, _values
from aiotensor.integrations.lightning._policy import BackgroundPolicy, callback_that_saves
from aiotensor.integrations.lightning._queue import SaveQueue
from aiotensor.pipeline.keys import Keys, checked_keys

_Path = str | os.PathLike[str]
_Result = TypeVar("_Result")


class CheckpointIO(plugins.CheckpointIO):
    """A Lightning plugin that saves verified, optionally encrypted checkpoints in the background.

    Saves and removals happen in the order of their calls, and at most two copies of the state are
    in memory. An error in the background is raised by the next call, or at the end of `fit`. No
    checkpoint is removed after a save has failed, until another save has succeeded.

    The plugin also loads Lightning's own files, and runs no pickled code. It can be pickled, as
    `ddp_spawn` requires, and the pickle then contains the key.

    Args:
        key: Encrypt the checkpoints with this key: 32 bytes from `generate_key`, a `Passphrase`, a
            `KeyProvider` or a list of these. Files that are not encrypted are then refused.
        unencrypted: A path or URL, or several, that may be loaded although they are not encrypted.
            Use it to resume from a run that had no key. Each such load issues a warning.
        background: By default, the saves of a `ModelCheckpoint` run in the background, unless
            Lightning needs the file at once. Other saves end before their call returns. False
            waits for every save. True waits for none, so call `wait` before you use a file.
        storage_options: Settings for the store, which docs/stores.md lists. They apply to URLs,
            and not to local paths.

    Example:
        trainer = lightning.Trainer(plugins=[CheckpointIO(key=key)])
    """

    def __init__(
        self,
        *,
        key: Keys = None,
        unencrypted: _Path | Iterable[_Path] = (),
        background: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        checked_keys(key)  # a wrong key should not wait for the end of the first epoch
        if not isinstance(background, bool | None):
            raise TypeError(f"background must be True, False or None, not {background!r}")
        paths = [unencrypted] if isinstance(unencrypted, str | os.PathLike) else unencrypted
        self._key = key
        self._unencrypted = {_absolute(path) for path in paths}
        self._background = background
        self._storage_options = dict(storage_options or {})
        self._queue = SaveQueue()
        self._policy = BackgroundPolicy()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _Path, storage_options: StorageOptions = None
    ) -> None:
        """Save a checkpoint, all or nothing. The caller may change it once the call returns.

        Args:
            checkpoint: The state to save.
            path: A local path or a URL. The file has the .aiot format, whatever its suffix.
            storage_options: Settings for the store, which override those of the plugin.
        """
        self._queue.wait_for_room()
        path = os.fspath(path)
        url = _absolute(path)
        is_safe = self._policy.allows(checkpoint, path)
        if scheme_of(url) and callback_that_saves(checkpoint, path):
            # s3fs would answer ModelCheckpoint from a listing that it made before this save.
            fsspec.core.url_to_fs(url)[0].invalidate_cache()
        options = {
            "url": url,
            "format": "aiot",
            "key": self._key,
            "prune": True,  # clears the temporary files of a killed run
            "storage_options": self._options_for(url) | dict(storage_options or {}),
        }
        tree = _values.encode(checkpoint)
        if not (is_safe if self._background is None else self._background):
            self._queue.save_now(partial(_write, aiotensor.sync.save, tree, options))
        elif self._queue.is_idle:
            self._queue.save_later(_write(aiotensor.sync.start_save, tree, options).wait)
        else:
            # `start_save` would start writing at once, and could overtake the save before it.
            self._queue.save_later(
                partial(_write, aiotensor.sync.save, _values.snapshot(tree), options)
            )

    def load_checkpoint(
        self, path: _Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Wait for the background saves of this process, and then load a checkpoint.

        Args:
            path: A local path or a URL.
            map_location: The device for the tensors. The default is the CPU.
            weights_only: Has no effect. Pickled code never runs.
        """
        self._queue.wait()
        url = _absolute(path)
        checkpoint, left_out = _loading.restore(self._read(url, map_location), url)
        _loading.warn_of_left_out(left_out.values(), url)
        return checkpoint

    def remove_checkpoint(self, path: _Path) -> None:
        """Remove a checkpoint once the earlier saves have succeeded. Do not wait for them.

        Args:
            path: A local path or a URL. It need not exist.
        """
        url = _absolute(path)
        options = self._options_for(url)
        self._queue.remove(
            partial(
                aiotensor.sync.delete, url, key=self._key, missing_ok=True, storage_options=options
            )
        )

    def wait(self) -> None:
        """Wait for all saves and removals, and raise the error of any that failed."""
        self._queue.wait()

    def teardown(self) -> None:
        """Like `wait`. Lightning calls this when `fit` ends, and the plugin stays usable."""
        self._policy = BackgroundPolicy()
        self._queue.wait()

    def __getstate__(self) -> dict[str, Any]:
        self._queue.wait()  # the copy may load a file next, and cannot wait for this process
        return {name: value for name, value in vars(self).items() if name != "_queue"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _queue=SaveQueue())

    def _options_for(self, url: str) -> dict[str, Any]:
        # Lightning also saves local temporary files, which would refuse a remote store's options.
        return self._storage_options if scheme_of(url) else {}

    def _read(self, url: str, map_location: object) -> Any:
        options = self._options_for(url)
        try:
            return _loading.read(url, self._key, options, map_location)
        except aiotensor.WrongKeyError as error:
            if self._key is None or _is_encrypted(url, options):
                raise
            if _resolved(url) not in map(_resolved, self._unencrypted):
                error.add_note(
                    "If you trust this file, name it in CheckpointIO(key=..., unencrypted=path)."
                )
                raise
        tree = _loading.read(url, None, options, map_location)
        warnings.warn(
            f"{redact(url)} is not encrypted, so the key does not show who wrote it. Remove it "
            "from `unencrypted` once the run has saved a checkpoint of its own",
            aiotensor.AiotensorWarning,
            stacklevel=3,
        )
        return tree


def _write(save: Callable[..., _Result], tree: object, options: dict[str, Any]) -> _Result:
    """Call `save` or `start_save`, and say what to do about a value that it refuses."""
    try:
        return save(tree, **options)
    except ValueError as error:
        if "prune needs" not in str(error):
            raise
        return save(tree, **options | {"prune": False})  # the store cannot delete
    except TypeError as error:
        if "cannot be stored" not in str(error):
            raise
        raise TypeError(
            f"{error}. Leave out a hyperparameter with save_hyperparameters(ignore=[...]), or "
            "replace the object by plain values in on_save_checkpoint"
        ) from None


def _is_encrypted(url: str, storage_options: StorageOptions) -> bool:
    try:
        with aiotensor.sync.open(url, storage_options=storage_options):
            return False
    except aiotensor.WrongKeyError:
        return True


def _absolute(path: _Path) -> str:
    """Return a URL that means the same file later, even if the working directory changes."""
    url = os.fspath(path)
    return url if scheme_of(url) else os.path.abspath(os.path.expanduser(url))


def _resolved(url: str) -> str:
    """Follow links, as ModelCheckpoint does for its folder."""
    return url if scheme_of(url) else os.path.realpath(url)
