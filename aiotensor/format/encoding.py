"""What a format provides for writing, and helpers that the writers share.

A format's `output` function takes a tree of `TensorEntry` values and returns `OutputFiles`, with an
`Encoder` for each file. An encoder only describes the layout. The pipeline obtains the tensors'
bytes, computes their checksums, encrypts them and writes them.
"""

import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from aiotensor.core.warnings import list_names, warn
from aiotensor.format import limits, torchao, tree
from aiotensor.format.checksums import XXH3, Algorithm
from aiotensor.format.composite import FEATURES, Composite, Opaque
from aiotensor.format.manifest import BaseFile, TensorEntry, Tree

Placement: TypeAlias = tuple[bytes, TensorEntry]
"""The bytes to write just before a tensor (padding or a header), and the tensor itself.

Only a tensor that has data gets a placement.
"""

# The most values that one error lists.
_MAX_LISTED = 50


class ChunkEncryptor(Protocol):
    """Encrypts the chunks of one file, on worker threads."""

    def encrypt(self, chunk: int, plaintext: memoryview, ciphertext: memoryview) -> None:
        """Encrypt chunk number `chunk` into `ciphertext`, whose last `TAG_NBYTES` get the tag."""


@dataclass(frozen=True)
class FileKey:
    """The random key that encrypts one file, and the key slots that store it in wrapped form."""

    key: bytes = field(repr=False)
    slots: Sequence[object]


class IndexSigner(Protocol):
    def wrap(self, index: bytes, *, is_draft: bool = False) -> bytes:
        """Return what a signed file stores for `index`. A draft only has the right size."""


@dataclass(frozen=True)
class BaseIndex:
    """What the writer of a delta knows of its base."""

    chain: Sequence[BaseFile]
    """The base, and then the base's own bases."""
    entries: Sequence[TensorEntry]
    tensors: Mapping[str, int]
    """For the flat name of each tensor that can be built on, its position in `entries`."""
    files: Mapping[str, int]
    """The same for the companion files."""


@dataclass(frozen=True)
class WriteSettings:
    """The options of a save that a format's writer needs."""

    name: str
    """The destination's file name, from which the names of shards and data files are built."""
    metadata: Mapping[str, str]
    algorithm: Algorithm = XXH3
    """The checksum algorithm for chunks."""
    file_key: FileKey | None = None
    """The key to encrypt with, or None to write plaintext."""
    max_shard_nbytes: int | None = None
    token: str = ""
    """12 random hexadecimal digits that make the names of the save's other files unique."""
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The companion files. Only the native format stores their content."""
    compress: bool = False
    base: BaseIndex | None = None
    """The checkpoint to write a delta against."""
    signer: IndexSigner | None = None


class Encoder:
    """The layout of one file: a head, then the placements, then a tail."""

    placements: Sequence[Placement] = ()
    file_placements: Sequence[Placement] = ()
    """The companion files, which follow the tensors."""
    file_contents: Mapping[TensorEntry, bytes]
    """The content of each entry of `file_placements`."""
    size: int
    """The size of the whole file. For a coded file it is an upper bound, until `tail` has run."""
    is_coded = False
    """True if each chunk gets an encoding, which the pipeline passes to `add_encodings`."""
    compresses = False
    origins: Mapping[TensorEntry, int]
    """In a coded file, the base's entry that each tensor is compared with, if it has one."""
    chunk_nbytes = 1 << 20
    algorithm: Algorithm | None = None
    """The checksum to compute for each chunk, or None if the format stores no checksums."""
    encryptor: ChunkEncryptor | None = None
    head_has_checksums = False
    """True if `head` needs the checksums, so the tensors have to be read twice."""
    digest: str | None = None
    """The file's digest, if the format has one. It is set by `tail`."""

    def head(self, digests: bytes) -> bytes:
        """Return the bytes before the first placement.

        `digests` is the concatenated checksums of all chunks if `head_has_checksums` is true, and
        is empty otherwise.
        """
        return b""

    def add_encodings(self, encodings: bytes, sizes: Sequence[int]) -> None:
        """Record the encodings and the stored sizes of the next chunks of a coded file."""

    def tail(self, digests: bytes, tags: bytes) -> bytes:
        """Return the bytes after the last placement, given all chunks' checksums and tags."""
        return b""


class BytesEncoder(Encoder):
    """A file that holds no tensor data, and whose whole content is known in advance."""

    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        self._content = content

    def head(self, digests: bytes) -> bytes:
        return self._content


class SequentialEncoder(Encoder):
    """A file that is laid out by appending bytes and tensors in order.

    It suits formats without checksums, where every byte outside the tensors is known in advance.
    """

    def __init__(self) -> None:
        self.size = 0
        self.placements: list[Placement] = []
        self._pending = bytearray()

    def add_bytes(self, data: bytes) -> None:
        self._pending += data
        self.size += len(data)

    def align(self, nbytes: int) -> None:
        """Append zeros until the size is a multiple of `nbytes`."""
        self.add_bytes(bytes(-self.size % nbytes))

    def add_tensor(self, entry: TensorEntry) -> int:
        """Append a tensor, and return its offset in the file."""
        if entry.nbytes:
            self.placements.append((bytes(self._pending), entry))
            self._pending.clear()
        self.size += entry.nbytes
        return self.size - entry.nbytes

    def tail(self, digests: bytes, tags: bytes) -> bytes:
        return bytes(self._pending)


@dataclass(frozen=True)
class OutputFiles:
    """The files of one save. Publishing the main file commits the save."""

    main: Callable[[], Encoder]
    """Returns the main file's encoder. Call it after the other files have been written."""
    others: Mapping[str, Encoder] = field(default_factory=dict)
    """The shards or data files, by file name."""
    suffix: str = ""
    """Text that turns the destination into the main file's name, such as ".index.json"."""

    @classmethod
    def single(cls, encoder: Encoder) -> "OutputFiles":
        return cls(lambda: encoder)


def list_refused(problems: Sequence[str]) -> str:
    """Join the reasons why values cannot be stored into one message of a bounded length."""
    more = len(problems) - _MAX_LISTED
    return "; ".join(problems[:_MAX_LISTED]) + (f"; and {more:,} more" if more > 0 else "")


def check_storable(structure: Tree) -> None:
    """Raise `TypeError` if a tree from another file has values that no format can store."""
    composites = list(tree.composites(structure))
    refused = tree.opaque_objects(structure) if composites else {}
    refused |= {
        name: node.type
        for name, node in composites
        if not isinstance(node, Opaque) and node.type not in FEATURES
    }
    if refused:
        problems = [f"{name[:200]!r} is a {kind[:200]!r}" for name, kind in refused.items()]
        raise TypeError(
            f"{list_refused(problems)}, which cannot be stored; flat=True keeps only the tensors, "
            "including those inside"
        )


def flat_entries(structure: Tree, format_name: str) -> dict[str, TensorEntry]:
    """Return the tensors by flat name, for a format that holds only named tensors.

    Raises if the tree has a non-tensor value, a meta tensor, or two tensors with the same flat
    name.
    """
    check_storable(structure)
    refused = [
        f"{name!r} is of type {leaf.type if isinstance(leaf, Composite) else type(leaf).__name__}"
        for name, leaf in tree.leaves(structure)
        if not isinstance(leaf, TensorEntry)
    ]
    if refused:
        raise TypeError(
            f"{list_refused(refused)}, but {format_name} holds only tensors; flat=True leaves out "
            "the rest"
        )
    entries: dict[str, TensorEntry] = {}
    for name, leaf in tree.leaves(structure):
        if name in entries:
            raise ValueError(f"the name {name!r} is taken, and {format_name} has only flat names")
        if leaf.is_meta:
            raise ValueError(f"{name!r} is a meta tensor, which {format_name} cannot hold")
        entries[name] = leaf
    limits.check("the tensor count", len(entries), limits.TENSORS)
    if format_name != "safetensors" and (weights := torchao.find_weights(entries)):
        warn(
            f"{format_name} holds only the parts of the quantized weights {list_names([*weights])}"
            ", which will load as plain tensors; .aiot and safetensors keep such weights whole"
        )
    return entries


def unsupported_dtype_error(name: str, entry: TensorEntry, format_name: str) -> ValueError:
    """Return the error to raise when a format cannot hold a tensor's dtype."""
    dtype = (entry.notes and entry.notes.raw_dtype) or entry.dtype
    return ValueError(f"{name!r} has dtype {dtype}, which {format_name} cannot hold")


def split_into_shards(
    entries: Mapping[str, TensorEntry], settings: WriteSettings, suffix: str
) -> Generator[tuple[str, dict[str, TensorEntry]]]:
    """Yield each shard's file name and tensors, keeping the tensors in order.

    A tensor that is larger than `settings.max_shard_nbytes` gets a shard to itself.
    """
    assert settings.max_shard_nbytes
    shards: list[dict[str, TensorEntry]] = [{}]
    nbytes = 0
    for name, entry in entries.items():
        if shards[-1] and nbytes + entry.stored_nbytes > settings.max_shard_nbytes:
            shards.append({})
            nbytes = 0
        shards[-1][name] = entry
        nbytes += entry.stored_nbytes
    limits.check("the shard count", len(shards), limits.SHARDS)
    for number, shard in enumerate(shards, 1):
        yield generated_name(settings, suffix, f"{number:05}-of-{len(shards):05}{suffix}"), shard


def generated_name(settings: WriteSettings, suffix: str, ending: str) -> str:
    """Return the name `<stem>-<token>-<ending>` for a shard or data file of a save.

    The stem is the destination's name without `suffix`, shortened and with unsafe characters
    replaced.
    """
    return f"{_safe_stem(settings.name, suffix)}-{settings.token}-{ending}"


def _safe_stem(name: str, suffix: str) -> str:
    stem = name.removesuffix(suffix)[:100]
    return "".join(char if char.isalnum() or char in "-_." else "_" for char in stem)


def native_shards_among(names: Iterable[str], main_name: str) -> list[str]:
    """Return the names that a save to the .aiot file `main_name` could have given its shards."""
    shard = re.escape(_safe_stem(main_name, ".aiot")) + r"-[0-9a-f]{12}-\d+-of-\d+\.aiot"
    return [name for name in names if re.fullmatch(shard, name)]


def is_generated_name(name: str) -> bool:
    """Return True if `name` has the form that `generated_name` returns."""
    return bool(re.fullmatch(r"[\w.-]*-[0-9a-f]{12}-[\w.-]+", name))
