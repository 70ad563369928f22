"""Save and load verified model weights with asyncio.

The names here, and those of `aiotensor.sync`, are the public interface. All else is private.
"""

import logging as _logging

from aiotensor import sync
from aiotensor._checkpoint import Checkpoint, open
from aiotensor._client import Client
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
from aiotensor._load import load
from aiotensor._save import Receipt, save
from aiotensor._stats import Stats
from aiotensor._verify import VerifyReport, verify
from aiotensor._version import __version__
from aiotensor.drivers.contract import Driver, Source
from aiotensor.drivers.registry import register_driver
from aiotensor.format.manifest import TensorInfo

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
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "Receipt",
    "Source",
    "SourceChangedError",
    "Stats",
    "StoreFullError",
    "TensorInfo",
    "TransportError",
    "VerifyReport",
    "WrongKeyError",
    "__version__",
    "load",
    "open",
    "register_driver",
    "save",
    "sync",
    "verify",
]
