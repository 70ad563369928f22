"""Save and load verified model weights with asyncio.

    save, start_save, create    Write a checkpoint: at once, in the background, or tensor by tensor.
    load, load_into, open       Read a checkpoint: into new tensors, into a module, or in parts.
    verify, convert, rekey      Check a checkpoint, copy it, or change its keys.
    unpack                      Write out its companion files, such as a config and a tokenizer.
    list_checkpoints, exists    Find checkpoints.
    diff, delete                Compare two checkpoints, or remove one.
    CheckpointManager           Keep the last steps of a training run, resume it, or follow it.
    Client                      Share connections and a memory budget between calls.

`aiotensor.sync` has a blocking version of every call. `aiotensor.distributed` is for many ranks,
`aiotensor.integrations` is for transformers and vLLM, and `aiotensor.testing` is for the authors of
drivers. The names in these modules and in `aiotensor` itself are the public interface. All other
modules are private.

Example:
    model = torch.nn.Linear(8, 4)
    await aiotensor.save(model, "model.aiot")
    await aiotensor.load_into(model, "model.aiot")
"""

import logging as _logging

from aiotensor import distributed, sync
from aiotensor._version import __version__
from aiotensor.api.client import Client
from aiotensor.api.convert import convert
from aiotensor.api.create import Writer, create
from aiotensor.api.diff import DiffReport, diff
from aiotensor.api.docstrings import set_public_module as _set_public_module
from aiotensor.api.folders import delete, exists, list_checkpoints
from aiotensor.api.load import load
from aiotensor.api.load_into import LoadReport, load_into
from aiotensor.api.module_helpers import empty_weights, from_burn, to_burn
from aiotensor.api.open import Checkpoint, open
from aiotensor.api.pending import PendingSave
from aiotensor.api.rekey import rekey
from aiotensor.api.save import save, start_save
from aiotensor.api.unpack import unpack
from aiotensor.api.verify import VerifyReport, verify
from aiotensor.core.errors import (
    AccessError,
    AiotensorError,
    AlreadyExistsError,
    FormatError,
    IntegrityError,
    LimitError,
    MismatchError,
    NotFoundError,
    SourceChangedError,
    StoreFullError,
    TransportError,
    WrongKeyError,
)
from aiotensor.core.stats import Stats
from aiotensor.core.warnings import AiotensorWarning
from aiotensor.drivers.base import Driver, Source
from aiotensor.drivers.registry import register_driver
from aiotensor.format.manifest import Placeholder, TensorInfo
from aiotensor.pipeline.keys import KeyProvider, Passphrase, generate_key
from aiotensor.pipeline.save.commit import Receipt
from aiotensor.runs.manager import CheckpointManager

_logging.getLogger("aiotensor").addHandler(_logging.NullHandler())

__all__ = [
    "AccessError",
    "AiotensorError",
    "AiotensorWarning",
    "AlreadyExistsError",
    "Checkpoint",
    "CheckpointManager",
    "Client",
    "DiffReport",
    "Driver",
    "FormatError",
    "IntegrityError",
    "KeyProvider",
    "LimitError",
    "LoadReport",
    "MismatchError",
    "NotFoundError",
    "Passphrase",
    "PendingSave",
    "Placeholder",
    "Receipt",
    "Source",
    "SourceChangedError",
    "Stats",
    "StoreFullError",
    "TensorInfo",
    "TransportError",
    "VerifyReport",
    "Writer",
    "WrongKeyError",
    "__version__",
    "convert",
    "create",
    "delete",
    "diff",
    "distributed",
    "empty_weights",
    "exists",
    "from_burn",
    "generate_key",
    "list_checkpoints",
    "load",
    "load_into",
    "open",
    "register_driver",
    "rekey",
    "save",
    "start_save",
    "sync",
    "to_burn",
    "unpack",
    "verify",
]

_set_public_module(__name__, *(globals()[name] for name in __all__))
