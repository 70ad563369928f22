"""Save and load verified model weights with asyncio.

The names here, and those of `aiotensor.sync`, are the public interface. All else is private.
"""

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
    TransportError,
    WrongKeyError,
)
from aiotensor._load import load
from aiotensor._save import Receipt, save
from aiotensor._verify import VerifyReport, verify
from aiotensor._version import __version__
from aiotensor.drivers.contract import Driver, Source
from aiotensor.drivers.registry import register_driver
from aiotensor.format.manifest import TensorInfo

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
