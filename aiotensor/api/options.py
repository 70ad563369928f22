"""The types of options that several public calls share. `docstrings.py` describes the options.

The other option types, such as `Select` and `Keys`, are defined beside the code that applies them.
"""

import io
import os
from collections.abc import Callable, Mapping
from typing import IO, TYPE_CHECKING, Any, Literal, TypeAlias

from aiotensor.format.manifest import TensorInfo

if TYPE_CHECKING:
    import torch


URL: TypeAlias = str | os.PathLike[str] | IO[bytes] | io.IOBase
DeviceLike: TypeAlias = "str | int | torch.device"
DType: TypeAlias = (
    "torch.dtype | str | Callable[[str, TensorInfo], torch.dtype | str | None] | None"
)
Framework: TypeAlias = Literal["torch", "numpy", "paddle"]
Checksum: TypeAlias = Literal["xxh3", "blake3"]
StorageOptions: TypeAlias = Mapping[str, Any] | None
Transform: TypeAlias = Callable[[str, Any], Any] | None
