"""What every format is parsed into, and what every format is written from.

A parser checks each claim of a header before it builds these; later stages trust them. The
per-tensor classes stay out of the garbage collector's sight, whose passes stall the loop.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from aiotensor._errors import FormatError
from aiotensor.format import limits
from aiotensor.format.checksums import Checksums
from aiotensor.format.dtypes import ITEMSIZE

Tree: TypeAlias = Any
"""Dicts, lists and tuples of plain values and `TensorEntry`. A tie is one entry met twice."""

Kind: TypeAlias = Literal["tensor", "ndarray", "npscalar"]


class Extent(Struct, frozen=True, gc=False):
    """Where a tensor's bytes lie, and how they are checked."""

    source: str
    """The object's name relative to the one that was opened, which itself is ""."""
    offset: int
    nbytes: int
    """Zero for an empty tensor, and for one stored without data."""
    checksums: Checksums | None = None
    chunk_nbytes: int = 0
    first_chunk: int = 0
    padding: int = 0
    """Bytes after the data that must be zero."""


NOWHERE = Extent("", 0, 0)


class TensorEntry(Struct, frozen=True, eq=False, gc=False):
    """One stored tensor: C-contiguous and little-endian."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    extent: Extent = NOWHERE
    kind: Kind = "tensor"
    """What it is in a loaded tree."""
    is_meta: bool = False

    @property
    def stored_nbytes(self) -> int:
        return 0 if self.is_meta else self.nbytes


class TensorInfo(Struct, frozen=True, gc=False):
    """A tensor as it is stored."""

    dtype: str
    """torch's name for it, such as "bfloat16"."""
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, entry: TensorEntry) -> "TensorInfo":
        return cls(entry.dtype, entry.shape, entry.nbytes)


@dataclass(frozen=True)
class Manifest:
    format: str
    tree: Tree
    metadata: dict[str, str] = field(default_factory=dict)
    digest: str | None = None
    unverifiable: str | None = None
    """Why some of the tensors have no checksums, if so."""


@dataclass(frozen=True)
class Span:
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Stored:
    """An object about to be parsed."""

    name: str
    size: int
    head: bytes
    """The first `HEAD_NBYTES`, or all of a smaller object."""


HEAD_NBYTES = 64 << 10

Parser: TypeAlias = Generator[Span, bytes, Manifest]


class Encoder(Protocol):
    """The layout of one file: a head, the tensors with zeros between them, and a tail."""

    placements: list[tuple[int, TensorEntry]]
    """The tensors with data, in order, and their offsets from the end of the head."""
    size: int
    chunk_nbytes: int
    head_has_checksums: bool

    def head(self, digests: bytes) -> bytes:
        """`digests` is empty unless `head_has_checksums`."""

    def tail(self, digests: bytes) -> tuple[bytes, str | None]:
        """The last bytes of the file, and its digest if the format has one."""


def tensor_nbytes(dtype: str, shape: Sequence[int]) -> int:
    """The size of a tensor that a header describes, or an error if there can be none."""
    if dtype not in ITEMSIZE:
        raise FormatError(f"unknown dtype {dtype[:80]!r}")
    limits.check("a tensor's rank", len(shape), limits.RANK)
    for length in shape:
        if type(length) is not int or not 0 <= length <= limits.TENSOR_NBYTES:
            raise FormatError("a tensor's shape holds something other than a length")
    nbytes = math.prod(shape) * ITEMSIZE[dtype]
    # The strides of an empty tensor must fit too.
    span = nbytes or math.prod(filter(None, shape)) * ITEMSIZE[dtype]
    limits.check("a tensor's size in bytes", span, limits.TENSOR_NBYTES)
    return nbytes
