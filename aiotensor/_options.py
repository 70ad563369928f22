"""The types of the options that the public calls share, and checks of their values."""

import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import IO, TYPE_CHECKING, Any, Literal, TypeAlias

from aiotensor.format.manifest import TensorInfo

if TYPE_CHECKING:
    import torch

    from aiotensor import _blocking, _client

URL: TypeAlias = str | os.PathLike[str] | IO[bytes] | io.IOBase
Device: TypeAlias = "str | int | torch.device"
DType: TypeAlias = (
    "torch.dtype | str | Callable[[str, TensorInfo], torch.dtype | str | None] | None"
)
Select: TypeAlias = (
    str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | Callable[[str], object] | None
)
Index: TypeAlias = slice | tuple[slice | EllipsisType, ...] | None
Slices: TypeAlias = Mapping[str, Index] | Callable[[str, TensorInfo], Index] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None
Transform: TypeAlias = Callable[[str, Any], Any] | None
Framework: TypeAlias = Literal["torch", "numpy", "paddle"]
Checksum: TypeAlias = Literal["xxh3", "blake3"]
Verify: TypeAlias = bool | Literal["required"]
StorageOptions: TypeAlias = Mapping[str, Any] | None
AnyClient: TypeAlias = "_client.Client | _blocking.Client | None"


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map strings to strings, but {key!r} does not")
    return {str.encode(key).decode(): str.encode(text).decode() for key, text in metadata.items()}
