"""What a parser may ask its caller for. It yields one of these, and is sent the answer."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from aiotensor.core.errors import FormatError
from aiotensor.format.manifest import Manifest

T = TypeVar("T")

HEAD_NBYTES = 64 << 10


@dataclass(frozen=True)
class ObjectInfo:
    """An object about to be parsed."""

    name: str
    size: int
    head: bytes
    """The first `HEAD_NBYTES`, or all of a smaller object."""


@dataclass(frozen=True)
class Span:
    """Answered with its bytes."""

    offset: int
    nbytes: int


@dataclass(frozen=True)
class Argon2:
    """Argon2id, version 1.3, giving 32 bytes."""

    salt: bytes
    iterations: int
    memory_kib: int
    lanes: int


@dataclass(frozen=True)
class KeySlot:
    """Takes a passphrase if it has `argon2`, a provider if it has `wrapped`, else a raw key."""

    open: Callable[[bytes], bytes | None] = field(repr=False)
    """From the raw, derived or unwrapped key to the file's own, or to None if it is wrong."""
    argon2: Argon2 | None = None
    wrapped: bytes | None = None


@dataclass(frozen=True)
class Unlock:
    """Answered with the file's key."""

    key_slots: Sequence[KeySlot]


@dataclass(frozen=True)
class Shards:
    """Checkpoints beside this one. Answered with their manifests, by name."""

    names: Sequence[str]
    keys: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The caller's keys open no shard: a plain index could splice any files under them."""


@dataclass(frozen=True)
class DataFiles:
    """Files of bare bytes beside this one. Answered with their sizes, by name."""

    names: Sequence[str]


ParserRequest: TypeAlias = Span | Unlock | Shards | DataFiles
ParseSteps: TypeAlias = Generator[ParserRequest, Any, T]
Parser: TypeAlias = ParseSteps[Manifest]


def check_relative(name: str) -> None:
    """Refuse a file name that could lead out of the checkpoint's folder."""
    is_odd = "\\" in name or "::" in name or not name.isprintable()
    if is_odd or {"", ".."} & set(name.split("/")):
        raise FormatError(f"the file name {name[:200]!r} is not a path within the folder")
