"""Blocking versions of aiotensor's calls, for scripts, notebooks and threads.

Each call takes the same arguments as its async version in `aiotensor`. The work runs on an event
loop in another thread, so the calls also work where a loop is already running. Ctrl-C cancels the
work, and `KeyboardInterrupt` is raised once the work has cleaned up.

`aiotensor.sync.distributed` has the blocking `distributed.load`, and `aiotensor.sync.huggingface`
has the blocking calls for transformers models.

Example:
    aiotensor.sync.save(torch.nn.Linear(8, 4), "model.aiot")
    state = aiotensor.sync.load("model.aiot")
"""

# This package only wraps the async calls, with the helpers in `aiotensor.api.blocking`. It is in
# the top layer, so it may import any other.

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView, Mapping
from functools import partial
from typing import Any, TypeVar

from aiotensor.api import blocking as _blocking
from aiotensor.api import blocking_open as _blocking_open
from aiotensor.api import blocking_save as _blocking_save
from aiotensor.api import client as _client
from aiotensor.api import convert as _convert
from aiotensor.api import create as _create
from aiotensor.api import diff as _diff
from aiotensor.api import docstrings as _docstrings
from aiotensor.api import folders as _folders
from aiotensor.api import load as _load
from aiotensor.api import load_into as _load_into
from aiotensor.api import open as _open
from aiotensor.api import pending as _pending
from aiotensor.api import rekey as _rekey
from aiotensor.api import save as _save
from aiotensor.api import unpack as _unpack
from aiotensor.api import verify as _verify
from aiotensor.api.module_helpers import empty_weights
from aiotensor.format.manifest import TensorInfo
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.runs import manager as _run_manager
from aiotensor.sync import _manager, distributed, huggingface

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "Client",
    "PendingSave",
    "Writer",
    "convert",
    "create",
    "delete",
    "diff",
    "distributed",
    "empty_weights",
    "exists",
    "huggingface",
    "list_checkpoints",
    "load",
    "load_into",
    "open",
    "rekey",
    "save",
    "start_save",
    "unpack",
    "verify",
]
_Class = TypeVar("_Class", bound=type)


def _documented_like(async_class: type) -> Callable[[_Class], _Class]:
    """Give a blocking class the documentation of `async_class`.

    The class's own docstring becomes a note after the summary. A public member that has no
    docstring gets that of the async member with the same name.
    """

    def document(cls: _Class) -> _Class:
        cls.__doc__ = _docstrings.blocking_docstring(async_class.__doc__, note=cls.__doc__)
        for name, member in vars(cls).items():
            if not name.startswith("_") and member.__doc__ is None:
                member.__doc__ = getattr(async_class, name).__doc__
        return cls

    return document


@_documented_like(_client.Client)
class Client(_client.BlockingClient):
    """This version is for blocking calls, and any number of threads may share it. In a forked
    child it starts afresh, with its own connections and budget.
    """


@_documented_like(_open.Checkpoint)
class Checkpoint(_blocking_open.CheckpointHandle):
    """The methods of this version block the calling thread."""

    def __getitem__(self, name: str) -> Any:
        self._inner._check_name(name)
        return self.get(name)

    def __contains__(self, name: object) -> bool:
        return name in self._inner

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def keys(self) -> KeysView[str]:
        return self._inner.keys()

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._inner.tensors

    @property
    def files(self) -> dict[str, int]:
        return self._inner.files

    @property
    def metadata(self) -> dict[str, str]:
        return self._inner.metadata

    @property
    def metadata_types(self) -> dict[str, str]:
        return self._inner.metadata_types

    @property
    def format(self) -> str:
        return self._inner.format

    @property
    def signer(self) -> str | None:
        return self._inner.signer

    @property
    def bases(self) -> list[str]:
        return self._inner.bases

    @property
    def digest(self) -> str | None:
        return self._inner.digest

    get = _blocking.blocking_method(_open.Checkpoint.get)
    read_file = _blocking.blocking_method(_open.Checkpoint.read_file)
    stream = _blocking.blocking_stream(_open.Checkpoint.stream)


@_documented_like(_run_manager.CheckpointManager)
class CheckpointManager(_manager.BlockingManager):
    """The methods of this version block the calling thread. The interpreter waits for its saves
    before it exits.
    """


@_documented_like(_create.Writer)
class Writer(_blocking.Handle):
    """The methods of this version block the calling thread."""

    _inner: _create.Writer

    @property
    def receipt(self) -> Receipt:
        return self._inner.receipt

    def write(self, name: str, tensor: object) -> None:
        try:
            self._run(partial(self._inner.write, name, tensor))
        except _create.REFUSALS:
            raise
        except BaseException:  # Ctrl-C may have come before the async writer heard of the call
            self._inner._has_failed = True
            raise
        finally:
            del tensor

    write.__doc__ = _docstrings.blocking_docstring(_create.Writer.write.__doc__)


@_documented_like(_pending.PendingSave)
class PendingSave(_blocking_save.SaveHandle):
    """In this version, `wait` and `cancel` block the calling thread. The interpreter waits for the
    save before it exits.
    """

    def done(self) -> bool:
        return self._job.has_ended

    def wait(self) -> Receipt:
        return self._wait()

    def cancel(self) -> None:
        try:
            self._stop()
        except BaseException:  # Ctrl-C is raised once the save has cleaned up
            self._stop()
            raise


convert = _blocking.blocking(_convert.convert)
create = _blocking.blocking_context(_create.create, Writer)
delete = _blocking.blocking(_folders.delete)
diff = _blocking.blocking(_diff.diff)
exists = _blocking.blocking(_folders.exists)
list_checkpoints = _blocking.blocking(_folders.list_checkpoints)
load = _blocking.blocking(_load.load)
load_into = _blocking.blocking(_load_into.load_into)
open = _blocking_open.blocking_open(_open.open, Checkpoint)
rekey = _blocking.blocking(_rekey.rekey)
save = _blocking.blocking(_save.save)
start_save = _blocking_save.blocking_start_save(_save.start_save, PendingSave)
unpack = _blocking.blocking(_unpack.unpack)
verify = _blocking.blocking(_verify.verify)

# `empty_weights` is the same function as `aiotensor.empty_weights`, so it keeps that module name.
_docstrings.set_public_module(
    __name__, *(globals()[name] for name in __all__ if name != "empty_weights")
)
