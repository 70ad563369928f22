"""What a format provides for writing."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from aiotensor.format import limits, tree
from aiotensor.format.checksums import XXH3, Algorithm
from aiotensor.format.manifest import TensorEntry, Tree

Placement: TypeAlias = tuple[bytes, TensorEntry]
"""A tensor with data, and the bytes that come just before it."""


class ChunkEncryptor(Protocol):
    def encrypt(self, chunk: int, plain: memoryview, sealed: memoryview) -> None:
        """`sealed` gets the ciphertext, and then the tag."""


@dataclass(frozen=True)
class FileKey:
    """A file's own key, and the slots that hold it wrapped."""

    key: bytes = field(repr=False)
    slots: Sequence[object]


@dataclass(frozen=True)
class WriteSettings:
    name: str
    """The last part of the destination's path."""
    metadata: Mapping[str, str]
    algorithm: Algorithm = XXH3
    keying: FileKey | None = None
    max_shard_nbytes: int | None = None
    token: str = ""
    """Unique to the save, for the names of its other files."""


class Encoder:
    """The layout of one file: a head, the placements, and a tail."""

    placements: Sequence[Placement] = ()
    size: int
    chunk_nbytes = 1 << 20
    algorithm: Algorithm | None = None
    encryptor: ChunkEncryptor | None = None
    head_has_checksums = False
    digest: str | None = None
    """Known after `tail`, if the format has one."""

    def head(self, digests: bytes) -> bytes:
        """`digests` is empty unless `head_has_checksums`."""
        return b""

    def tail(self, digests: bytes, tags: bytes) -> bytes:
        return b""


class Document(Encoder):
    """A file without tensors."""

    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        self._content = content

    def head(self, digests: bytes) -> bytes:
        return self._content


class SequentialEncoder(Encoder):
    """A file whose every byte but the tensors' is known in advance, added in order."""

    def __init__(self) -> None:
        self.size = 0
        self.placements: list[Placement] = []
        self._pending = bytearray()

    def add_bytes(self, data: bytes) -> None:
        self._pending += data
        self.size += len(data)

    def align(self, nbytes: int) -> None:
        self.add_bytes(bytes(-self.size % nbytes))

    def add_tensor(self, entry: TensorEntry) -> int:
        """Gives its offset."""
        if entry.nbytes:
            self.placements.append((bytes(self._pending), entry))
            self._pending.clear()
        self.size += entry.nbytes
        return self.size - entry.nbytes

    def tail(self, digests: bytes, tags: bytes) -> bytes:
        return bytes(self._pending)


@dataclass(frozen=True)
class OutputFiles:
    """The files of a save. `main` is asked for once the others are written, and commits them."""

    main: Callable[[], Encoder]
    others: Mapping[str, Encoder] = field(default_factory=dict)
    suffix: str = ""
    """Added to the destination, for the name of the main file."""

    @classmethod
    def single(cls, encoder: Encoder) -> "OutputFiles":
        return cls(lambda: encoder)


def flat_entries(structure: Tree, format_name: str) -> dict[str, TensorEntry]:
    """For formats that hold named tensors and nothing else."""
    entries: dict[str, TensorEntry] = {}
    for name, leaf in tree.leaves(structure):
        if not isinstance(leaf, TensorEntry):
            raise TypeError(
                f"{name!r} is of type {type(leaf).__name__}, but {format_name} holds only "
                "tensors; flat=True leaves out the rest"
            )
        if name in entries:
            raise ValueError(f"the name {name!r} is taken, and {format_name} has only flat names")
        if leaf.is_meta:
            raise ValueError(f"{name!r} is a meta tensor, which {format_name} cannot hold")
        entries[name] = leaf
    limits.check("the tensor count", len(entries), limits.TENSORS)
    return entries


def unsupported(name: str, entry: TensorEntry, format_name: str) -> ValueError:
    dtype = (entry.notes and entry.notes.raw_dtype) or entry.dtype
    return ValueError(f"{name!r} has dtype {dtype}, which {format_name} cannot hold")


def split_into_shards(
    entries: Mapping[str, TensorEntry], settings: WriteSettings, suffix: str
) -> Generator[tuple[str, dict[str, TensorEntry]]]:
    """File names and their tensors, in order. A tensor over the size gets a shard to itself."""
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
    stem = settings.name.removesuffix(suffix)[:100]
    plain = "".join(char if char.isalnum() or char in "-_." else "_" for char in stem)
    return f"{plain}-{settings.token}-{ending}"


def is_generated_name(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]*-[0-9a-f]{12}-[\w.-]+", name))
