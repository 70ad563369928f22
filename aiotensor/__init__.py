"""Save and load verified model weights with asyncio.

The names here, and those of `sync`, `distributed` and `testing`, are the public interface.
"""

import logging as _logging

from aiotensor import distributed, sync
from aiotensor._checkpoint import Checkpoint, open
from aiotensor._client import Client
from aiotensor._convert import convert
from aiotensor._errors import (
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
from aiotensor._keys import KeyProvider, Passphrase, generate_key
from aiotensor._load import load
from aiotensor._load_into import LoadReport, load_into
from aiotensor._modules import empty_weights, from_burn, to_burn
from aiotensor._publishing import Receipt
from aiotensor._rekey import rekey
from aiotensor._save import PendingSave, save, start_save
from aiotensor._stats import Stats
from aiotensor._verify import VerifyReport, verify
from aiotensor._version import __version__
from aiotensor._writer import Writer, create
from aiotensor.drivers.contract import Driver, Source
from aiotensor.drivers.registry import register_driver
from aiotensor.format.manifest import Placeholder, TensorInfo

_logging.getLogger("aiotensor").addHandler(_logging.NullHandler())

__all__ = [
    "AccessError",
    "AiotensorError",
    "AlreadyExistsError",
    "Checkpoint",
    "Client",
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
    "distributed",
    "empty_weights",
    "from_burn",
    "generate_key",
    "load",
    "load_into",
    "open",
    "register_driver",
    "rekey",
    "save",
    "start_save",
    "sync",
    "to_burn",
    "verify",
]
