"""The description of a checkpoint that every format is parsed into and written from.

A `Manifest` holds a tree whose tensors are `TensorEntry` values. An entry refers to its bytes
through an `Extent`, or through several `Tile` values. A parser checks every claim of an index
before it creates these objects, and later stages trust them.

The classes that exist once per tensor are declared with `gc=False`. Otherwise a large checkpoint
would lengthen the garbage collector's passes, which stall the event loop.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.checksums import Checksums, WholeChecksum
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.view import Corner, View

Tree: TypeAlias = Any
"""Nested dicts, lists, tuples and `Composite` nodes, around `TensorEntry` and simple values.

Tied tensors appear as the same `TensorEntry` object in several places.
"""

Kind: TypeAlias = Literal["tensor", "ndarray", "npscalar", "part"]
"""What a saved value was: a torch tensor, a NumPy array, a NumPy scalar, or a part of a tensor.

A part, such as the scales of a quantized tensor, is never cast.
"""

TAG_NBYTES = 16
"""The size of the authentication tag of one encrypted chunk."""

_NOTES_KEY = "aiotensor.notes"


class Cipher(Protocol):
    """Decrypts the chunks of an extent, on worker threads. It holds their tags."""

    def decrypt(self, chunk: int, ciphertext: memoryview, plaintext: memoryview) -> bool:
        """Decrypt chunk number `chunk` into `plaintext`, and return True if it is authentic.

        If the chunk is not authentic, `plaintext` is left with none of its content. `ciphertext`
        must extend `TAG_NBYTES` past the end of the chunk. The cipher may overwrite these extra
        bytes during the call, and restores them on success.
        """


class Decoder(Struct, frozen=True, gc=False):
    """Converts an extent that is not stored as little-endian elements.

    An extent that has a decoder is always read and decoded whole.
    """

    decode: Callable[[memoryview], Any]
    """Takes the extent's bytes, and returns a writable buffer of little-endian elements."""
    nbytes: int
    """The size of the buffer that `decode` returns."""


class RecordHeader(Struct, frozen=True, gc=False):
    """A header that a format stores next to a tensor's data instead of in the index.

    Examples are a zip entry's local header and a tensorizer record's header. A header is read only
    when its tensor is, so that opening a file does not cost a read for every tensor.
    """

    offset: int
    nbytes: int
    extent_from: Callable[[bytes], "Extent"]
    """Takes the header's bytes, and returns the extent to read."""
    is_checked: bool
    """True if the extent that `extent_from` returns can be verified."""
    is_only_a_check: bool = False
    """True if the header is needed only for verifying, so an unverified load can skip it."""
    trailer: range | None = None
    """The offsets of bytes after the data. `extent_from` gets them appended to the header's."""


class Encoding(IntEnum):
    """How one chunk of a compressed file or of a delta is stored. The numbers are in files."""

    RAW = 0
    COMPRESSED = 1
    UNCHANGED = 2
    """Nothing is stored, because the chunk is that of the base."""
    CHANGES = 3
    """Only the numbers that differ from the base's are stored."""


class ChunkTable(NamedTuple):
    """Where and how a coded file stores its chunks, by their numbers in the file."""

    encodings: bytes
    offsets: Sequence[int]
    """The start of each chunk, and then the end of the last."""
    cipher: Cipher | None


class Coding(Struct, eq=False, gc=False):
    """How to get the chunks of an extent whose stored bytes are not its logical ones."""

    table: ChunkTable
    width: int
    """The size of the numbers that the encodings work on."""
    origin: int | None
    """The base's stored entry that this one builds on, or None if it needs no base."""
    base: "Extent | None" = None
    """The extent of `origin`. It is set when the base has been opened."""


class BaseFile(Struct, frozen=True, array_like=True):
    """A file that a delta is built on, as the delta's index lists it."""

    name: str
    digest: str
    file_key: bytes | None

    def __repr__(self) -> str:
        return f"BaseFile({self.name!r})"  # leaves out the key, which is secret


class Extent(Struct, frozen=True, eq=False, gc=False):
    """A byte range of an object, with how to decrypt, verify and decode it, in that order."""

    source: str
    """The object's name relative to the object that was opened, or "" for that object itself."""
    offset: int
    nbytes: int
    """The stored size. It is zero for an empty tensor and for a tensor stored without data."""
    checksums: Checksums | None = None
    """The checksums of all chunks of the object, not only of this extent."""
    chunk_nbytes: int = 0
    """The chunk size for `checksums` and `cipher`."""
    first_chunk: int = 0
    """The number of the extent's first chunk, as `checksums` and `cipher` count them."""
    padding: int = 0
    """The number of bytes after the data that must be zero."""
    cipher: Cipher | None = None
    whole_checksum: WholeChecksum | None = None
    decoder: Decoder | None = None
    header: RecordHeader | None = None
    """If set, this extent is provisional, and reading the header yields the real one."""
    coding: Coding | None = None
    """If set, `offset` and `nbytes` are logical, and this says where the stored chunks are."""

    @property
    def is_checked(self) -> bool:
        """True if a checksum or an authentication tag covers the data."""
        has_check = self.checksums is not None or bool(self.cipher or self.whole_checksum)
        return has_check or bool(self.header and self.header.is_checked)


EMPTY_EXTENT = Extent("", 0, 0)
"""The extent of an entry that refers to no stored bytes, such as one about to be saved."""


class Tile(Struct, frozen=True, gc=False):
    """A rectangular part of a tensor, stored as a strided view of an extent."""

    extent: Extent
    view: View
    corner: Corner
    is_conj: bool = False
    """True if the values are the complex conjugates of the stored ones (torch's conjugate bit)."""
    is_neg: bool = False
    """True if the values are the negatives of the stored ones (torch's negative bit)."""


class TorchaoPart(Struct, frozen=True, array_like=True, gc=False):
    """Says that a tensor is one part of a quantized weight. See `aiotensor.format.torchao`."""

    name: str
    """The attribute of the weight that holds this part, such as "qdata"."""
    description: str
    """torchao's JSON for the whole weight."""


class Notes(Struct, frozen=True, omit_defaults=True, gc=False):
    """Facts about a tensor that torch cannot represent. `TensorInfo` describes the fields.

    The field names are stored in files.
    """

    raw_dtype: str | None = None
    raw_shape: tuple[int, ...] | None = None
    param_id: int | None = None
    torchao: TorchaoPart | None = None


class TensorEntry(Struct, frozen=True, eq=False, gc=False):
    """One stored tensor. Entries compare by identity, which is how ties are recognized.

    Without `tiles`, the tensor's elements start at the beginning of `extent`, in row-major order.
    """

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    extent: Extent = EMPTY_EXTENT
    """Where the data is. If there are tiles, this is the extent of the first tile."""
    kind: Kind = "tensor"
    """The type of value that the entry becomes in a loaded tree."""
    is_meta: bool = False
    """True if the tensor has elements but is stored without data. It loads as zeros."""
    tiles: tuple[Tile, ...] = ()
    """The parts of a tensor that is a view of a storage, or is split among shards."""
    notes: Notes | None = None

    @property
    def stored_nbytes(self) -> int:
        return 0 if self.is_meta else self.nbytes

    def as_tiles(self) -> tuple[Tile, ...]:
        """Return the tiles, or one tile for the whole tensor if the entry has none."""
        return self.tiles or (
            Tile(self.extent, View.row_major(self.shape), (0,) * len(self.shape)),
        )


class TensorInfo(Struct, frozen=True, gc=False, repr_omit_defaults=True):
    """The description of a stored tensor, available without reading its data.

    Attributes:
        dtype: torch's name for the element type, such as `"bfloat16"`.
        shape: The length of each dimension. It is `()` for a scalar.
        nbytes: The size in bytes of the whole tensor with this dtype and shape.
        raw_dtype: The file format's name for an element type that torch lacks, such as ONNX's
            `"INT4"`, otherwise None. Such a tensor loads as its raw bytes: `dtype` is `"uint8"`
            and `shape` is `(nbytes,)`. A quantized GGUF tensor keeps its rows, so only the last
            length of its `shape` counts bytes.
        raw_shape: The shape in elements of `raw_dtype`, or None if there is no `raw_dtype`.
        param_id: The id that the Burn framework gave the parameter, or None if it has none.
    """

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    raw_dtype: str | None = None
    raw_shape: tuple[int, ...] | None = None
    param_id: int | None = None

    @classmethod
    def of(cls, entry: TensorEntry) -> "TensorInfo":
        if notes := entry.notes:
            extra = (notes.raw_dtype, notes.raw_shape, notes.param_id)
            return cls(entry.dtype, entry.shape, entry.nbytes, *extra)
        return cls(entry.dtype, entry.shape, entry.nbytes)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands in for an object in a PyTorch file that aiotensor does not create.

    Creating an arbitrary pickled object would run code that the file chooses. aiotensor loads
    tensors, containers and plain data, and returns a placeholder for everything else. The tensors
    inside such an object are loaded, and have flat names like any others.

    Attributes:
        name: The qualified name of the object's class or function as the file states it, such as
            `"torch.nn.modules.linear.Linear"`.
        contents: The state dict of a module, or the attributes of any other object. The arguments
            that would create the object are under `"args"`, and a state that is not a dict of
            attributes is under `"state"`.
    """

    name: str
    contents: dict[Any, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Skipped:
    """Content of a file that is not in its tree. A call that leaves it out warns."""

    what: str
    """A noun phrase, such as "the sparse tensors". The warning puts the names after it."""
    advice: str
    """How to get at the content, or how to be rid of it."""
    names: Sequence[str] = ()
    """The flat names of the tensors. Bytes that the format does not explain have none."""
    stops_conversion: bool = False
    """True if these may be weights, which `convert` drops only with `flat` or `select`."""


@dataclass(frozen=True)
class Manifest:
    """The parsed index of a checkpoint."""

    format: str
    """The name of the format, as in `registry.FORMATS`."""
    tree: Tree
    metadata: dict[str, str] = field(default_factory=dict)
    digest: str | None = None
    """The hash of the index. Only the native format has one."""
    unverifiable: str | None = None
    """The reason why some tensors have no checksums, or None if all tensors have them."""
    is_encrypted: bool = False
    is_tamper_proof: bool = False
    """True if the digest covers this file's data too, through cryptographic checksums."""
    omitted: Sequence[str] = ()
    """Descriptions of the weights that are in the file but not in the tree."""
    shards: Mapping[str, "ShardResolver"] = field(default_factory=dict)
    """The shards that need not be opened until their data is wanted, by name.

    An extent whose source is one of these is provisional: only its size is known.
    """
    metadata_types: Mapping[str, str] = field(default_factory=dict)
    """The stored type of each `metadata` value that is not a string. Its text is JSON."""
    skipped: Sequence[Skipped] = ()
    """What reading calls warn about. Unlike `omitted`, it depends on `root` and `select`."""
    has_torchao_parts: bool = False
    """True if some entries may be parts of quantized weights. It spares other loads a search."""
    extra_roots: Mapping[str, Tree] = field(default_factory=dict)
    """Trees that are not part of `tree`, by the value of the `root` option that selects each."""
    files: Mapping[str, TensorEntry] = field(default_factory=dict)
    """The companion files that an .aiot file holds, by name, each as a tensor of bytes."""
    names_beside: Sequence[str] = ()
    """The companion files that were saved beside a safetensors file. They may since have gone."""
    stored_entries: Sequence[TensorEntry] = ()
    """An .aiot file's tensors and then its companion files, in the order of its index."""
    bases: Sequence[BaseFile] = ()
    """The files that a delta is built on, from its own base back to a full checkpoint."""
    file_key: bytes | None = field(default=None, repr=False)
    """The key of an encrypted .aiot file, which a delta stores in order to open its base."""
    signer: str | None = None
    """The fingerprint of the key that has signed the digest. The signature has been checked."""


ShardResolver: TypeAlias = Callable[[Manifest], dict[Extent, Extent]]
"""Checks a shard's manifest against the index, and maps its provisional extents to real ones."""


def tensor_nbytes(dtype: str, shape: Sequence[int]) -> int:
    """Return the size of a tensor that an index describes. Raise if no such tensor can exist."""
    if dtype not in ITEMSIZE:
        raise FormatError(f"unknown dtype {dtype[:80]!r}")
    limits.check("a tensor's rank", len(shape), limits.RANK)
    for length in shape:
        if type(length) is not int or not 0 <= length <= limits.TENSOR_NBYTES:
            raise FormatError("a tensor's shape holds something other than a length")
    nbytes = math.prod(shape) * ITEMSIZE[dtype]
    # An empty tensor has no bytes, but its strides must still fit in 64 bits.
    span = nbytes or math.prod(filter(None, shape)) * ITEMSIZE[dtype]
    limits.check("a tensor's size in bytes", span, limits.TENSOR_NBYTES)
    return nbytes


def big_endian_decoder(dtype: str, nbytes: int) -> Decoder | None:
    """Return a decoder that swaps bytes, or None if byte order does not matter for `dtype`."""
    # The real and imaginary parts of a complex number are swapped separately.
    width = ITEMSIZE[dtype] // (2 if dtype.startswith("complex") else 1)
    return Decoder(partial(_swap_bytes, width), nbytes) if width > 1 else None


def _swap_bytes(width: int, data: memoryview) -> Any:
    import numpy  # a slow import, which listing a file's tensors should not wait for

    return numpy.frombuffer(data, f"u{width}", len(data) // width).byteswap()


def metadata_with_notes(
    metadata: Mapping[str, str], notes: Mapping[str, Notes | None]
) -> dict[str, str]:
    """Return sorted metadata, with one more entry that holds the tensors' notes if there are any.

    This is how notes are stored in formats that have no field for them. `notes` is by tensor name.
    """
    if _NOTES_KEY in metadata:
        raise ValueError(f"the metadata key {_NOTES_KEY!r} is reserved")
    kept = {name: note for name, note in notes.items() if note}
    extra = {_NOTES_KEY: msgspec.json.encode(kept).decode()} if kept else {}
    return dict(sorted(metadata.items())) | extra


def move_notes_to_entries(metadata: dict[str, str], entries: dict[str, TensorEntry]) -> None:
    """Remove the entry that `metadata_with_notes` added, and put its notes on `entries`.

    Both dicts are changed in place.
    """
    try:
        notes = msgspec.json.decode(metadata.pop(_NOTES_KEY, "{}"), type=dict[str, Notes])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        raise FormatError(f"the metadata entry {_NOTES_KEY!r} is damaged") from None
    for name in notes.keys() & entries.keys():
        entries[name] = replace(entries[name], notes=notes[name])
