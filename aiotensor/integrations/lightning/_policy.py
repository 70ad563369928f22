"""Decides whether a save may go on after `save_checkpoint` has returned.

Lightning assumes that the file exists once the call returns, and gives a plugin no access to the
trainer. But a checkpoint holds the state of each `ModelCheckpoint`, which already names the file
that is being saved. That state and the call stack show who is saving, and whether anything needs
the file at once.
"""

import os
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint

_VERSION_SUFFIX = re.compile(r"-v\d+(\.\w+)?$")


class BackgroundPolicy:
    """What the saves of one `fit` have shown about their folders."""

    def __init__(self) -> None:
        self._used_folders: set[str] = set()
        self._folders_with_repeated_names: set[str] = set()

    def allows(self, checkpoint: Mapping[str, Any], path: str) -> bool:
        """Take note of a save, and return True if it is safe to finish it in the background."""
        owner = callback_that_saves(checkpoint, path)
        if owner is None or not _is_called_by_model_checkpoint():
            # The caller may use the file next: another rank, a SLURM requeue, the parent of a
            # spawned process. And no teardown may follow that could raise an error.
            return False
        folder = owner["dirpath"]
        # After the first save, the link and the repeated names that are checked below can be seen.
        is_first = folder not in self._used_folders
        self._used_folders.add(folder)

        # ModelCheckpoint adds "-v1" to a name only if the file exists. While a save is unfinished,
        # it would give the same name to a second checkpoint, and later remove both as one.
        is_last = path == owner["last_model_path"]
        if not is_last and _VERSION_SUFFIX.search(path):
            self._folders_with_repeated_names.add(folder)
        may_repeat = not is_last and folder in self._folders_with_repeated_names
        is_shared = sum(state["dirpath"] == folder for state in _callback_states(checkpoint)) > 1

        # `save_last="link"` points the link at the new file at once. After a kill, Lightning would
        # ignore the dangling link and train from the start.
        return not (is_first or may_repeat or is_shared or _has_link(folder))


def callback_that_saves(checkpoint: Mapping[str, Any], path: str) -> Mapping[str, Any] | None:
    """Return the state of the `ModelCheckpoint` that names `path`, if the checkpoint has one."""
    for state in _callback_states(checkpoint):
        names = (state["best_model_path"], state["last_model_path"], *state["best_k_models"])
        if path in names:
            return state
    return None


def _is_called_by_model_checkpoint() -> bool:
    """Return False for the user's own save, even if it goes to the callback's `last.ckpt`."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return ModelCheckpoint.__module__ in modules


def _callback_states(checkpoint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    callbacks = checkpoint.get("callbacks")
    if not isinstance(callbacks, Mapping):
        return []
    fields = {"dirpath", "best_model_path", "last_model_path", "best_k_models"}
    return [
        state for state in callbacks.values() if isinstance(state, Mapping) and fields <= {*state}
    ]


def _has_link(folder: str | None) -> bool:
    if not folder or not os.path.isdir(folder):
        return False
    return any(entry.is_symlink() for entry in Path(folder).iterdir())
