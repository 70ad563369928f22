"""What every format is parsed into, and what every format is written from.

A parser checks each claim of a header before it builds these; later stages trust them. The
per-tensor classes stay out of the garbage collector's sight, whose passes stall the loop.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.checksums import Checksums, WholeChecksum
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.view import Corner, View

Tree: TypeAlias = Any
"""Dicts, lists and tuples of plain values and `TensorEntry`. A tie is one entry met twice."""

Kind: TypeAlias = Literal["tensor", "ndarray", "npscalar"]

TAG_NBYTES = 16


class Cipher(Protocol):
    def decrypt(self, chunk: int, sealed: memoryview, plain: memoryview) -> bool:
        """Whether the chunk is authentic. If not, `plain` is left with none of it.

        `sealed` is the ciphertext and `TAG_NBYTES` more, which may be borrowed meanwhile.
        """


class Decoder(Struct, frozen=True, gc=False):
    """For an extent that is not stored as plain elements, and so is needed whole."""

    decode: Callable[[memoryview], Any]
    nbytes: int
    """The size of the buffer that `decode` gives."""


class Header(Struct, frozen=True, gc=False):
    """What a format keeps beside the data, away from its index. Read only if the data is."""

    offset: int
    nbytes: int
    extent_from: Callable[[bytes], "Extent"]
    is_checked: bool
    is_only_a_check: bool = False
    """Whether the data can be read without it."""


class Extent(Struct, frozen=True, eq=False, gc=False):
    """Where elements lie, and how they are decrypted, checked and decoded, in that order."""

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
    cipher: Cipher | None = None
    whole_checksum: WholeChecksum | None = None
    decoder: Decoder | None = None
    header: Header | None = None
    """If there is one, the real extent follows from it."""

    @property
    def is_checked(self) -> bool:
        has_own = self.checksums is not None or bool(self.cipher or self.whole_checksum)
        return has_own or bool(self.header and self.header.is_checked)


NOWHERE = Extent("", 0, 0)


class Tile(Struct, frozen=True, gc=False):
    """A rectangular part of a tensor, as a view of an extent."""

    extent: Extent
    view: View
    corner: Corner
    is_conj: bool = False
    is_neg: bool = False


class Notes(Struct, frozen=True, omit_defaults=True, gc=False):
    """What some formats say of a tensor, beyond what torch can."""

    raw_dtype: str | None = None
    raw_shape: tuple[int, ...] | None = None
    param_id: int | None = None


class TensorEntry(Struct, frozen=True, eq=False, gc=False):
    """One stored tensor. Without tiles it starts its extent, row-major and little-endian."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    extent: Extent = NOWHERE
    """With tiles, the first one's."""
    kind: Kind = "tensor"
    """What it is in a loaded tree."""
    is_meta: bool = False
    tiles: tuple[Tile, ...] = ()
    notes: Notes | None = None

    @property
    def stored_nbytes(self) -> int:
        return 0 if self.is_meta else self.nbytes

    def as_tiles(self) -> tuple[Tile, ...]:
        return self.tiles or (
            Tile(self.extent, View.row_major(self.shape), (0,) * len(self.shape)),
        )


class TensorInfo(Struct, frozen=True, gc=False, repr_omit_defaults=True):
    """A tensor as it is stored."""

    dtype: str
    """torch's name for it, such as "bfloat16"."""
    shape: tuple[int, ...]
    nbytes: int
    raw_dtype: str | None = None
    """The format's name for a type that torch lacks. The tensor is then its bytes, as uint8."""
    raw_shape: tuple[int, ...] | None = None
    param_id: int | None = None
    """Burn's."""

    @classmethod
    def of(cls, entry: TensorEntry) -> "TensorInfo":
        if notes := entry.notes:
            extra = (notes.raw_dtype, notes.raw_shape, notes.param_id)
            return cls(entry.dtype, entry.shape, entry.nbytes, *extra)
        return cls(entry.dtype, entry.shape, entry.nbytes)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for an object of a pickle that aiotensor does not make, as that would run code."""

    name: str
    """Of its class or function, as the file gives it."""


@dataclass(frozen=True)
class Manifest:
    format: str
    tree: Tree
    metadata: dict[str, str] = field(default_factory=dict)
    digest: str | None = None
    unverifiable: str | None = None
    """Why some of the tensors have no checksums, if so."""
    is_encrypted: bool = False
    is_tamper_proof: bool = False
    """Whether the digest covers the data with a cryptographic hash."""
    omitted: Sequence[str] = ()
    """Weights of the file that are not in the tree."""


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
