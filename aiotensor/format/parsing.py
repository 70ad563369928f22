"""The protocol between a parser and its caller, and checks that several parsers share.

A parser is a generator that does no I/O. It yields a request (`Span`, `Unlock`, `Shards`,
`DataFiles` or `FileSpans`), the caller sends it the answer, and in the end it returns a `Manifest`.
The pipeline resumes parsers on a worker thread, so they may compute for a long time.
"""

import json
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from aiotensor.core.errors import FormatError, LimitError
from aiotensor.format.manifest import Manifest

T = TypeVar("T")

HEAD_NBYTES = 64 << 10
"""How much of an object is read before its format is detected and its parser starts."""


@dataclass(frozen=True)
class ObjectInfo:
    """What a parser is told about the object that it parses."""

    name: str
    """The value for `Extent.source`: the name of a shard, or "" for the object that was opened."""
    size: int
    head: bytes
    """The object's first `HEAD_NBYTES` bytes, or all of a smaller object."""
    file_name: str = ""
    """The last segment of the object's URL, for formats that find their other files by name."""


@dataclass(frozen=True)
class Span:
    """A request for a byte range of the object. The caller answers with the bytes."""

    offset: int
    nbytes: int


@dataclass(frozen=True)
class Argon2:
    """The settings for deriving a 32-byte key from a passphrase with Argon2id, version 1.3."""

    salt: bytes
    iterations: int
    memory_kib: int
    lanes: int


@dataclass(frozen=True)
class KeySlot:
    """One way to obtain the key of an encrypted file.

    A slot with `argon2` needs a passphrase, a slot with `wrapped` needs a key provider, and a slot
    with neither needs a raw key.
    """

    open: Callable[[bytes], bytes | None] = field(repr=False)
    """Takes the raw, derived or unwrapped key. Returns the file key, or None for a wrong key."""
    argon2: Argon2 | None = None
    wrapped: bytes | None = None
    """The bytes to pass to a key provider's `unwrap`."""


@dataclass(frozen=True)
class Unlock:
    """A request to try the application's keys on the slots. The answer is the file key."""

    key_slots: Sequence[KeySlot]


@dataclass(frozen=True)
class Shards:
    """A request to parse other checkpoints in the same folder.

    The caller answers with a dict from name to manifest, for each shard that it has opened. It
    opens all of them, unless `needed` or `weight_map` lets it open fewer.
    """

    names: Sequence[str]
    keys: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The key of each encrypted shard, by name.

    The application's own keys are never tried on a shard. Otherwise anyone could write a plaintext
    index that splices together any files that are encrypted with those keys.
    """
    needed: Sequence[str] | None = None
    """If given, the parser needs only these shards. It leaves the rest to `Manifest.shards`."""
    weight_map: Mapping[str, str] | None = None
    """The shard of each tensor. The caller may leave out shards from which it wants nothing."""


@dataclass(frozen=True)
class DataFiles:
    """A request to open files of raw tensor data in the same folder.

    The caller answers with a dict from each name to the file's size.
    """

    names: Sequence[str]
    are_optional: bool = False
    """If true, a file that does not exist is left out of the answer instead of being an error."""


@dataclass(frozen=True)
class FileSpans:
    """A request for byte ranges of files that `DataFiles` has opened, to be fetched concurrently.

    The caller answers with a list of the bytes. The parser must check the ranges against the sizes.
    """

    spans: Sequence[tuple[str, Span]]


ParserRequest: TypeAlias = Span | Unlock | Shards | DataFiles | FileSpans
ParseSteps: TypeAlias = Generator[ParserRequest, Any, T]
"""A parser, or a part of one to call with `yield from`, that returns a `T`."""
Parser: TypeAlias = ParseSteps[Manifest]


def check_relative(name: str) -> None:
    """Raise `FormatError` if a file name could lead out of the checkpoint's folder."""
    has_unsafe_text = "\\" in name or "::" in name or not name.isprintable()
    if has_unsafe_text or {"", ".."} & set(name.split("/")):
        raise FormatError(f"the file name {name[:200]!r} is not a path within the folder")


def load_json_object(
    data: bytes, what: str, convert: Callable[[dict[str, Any]], Any] = lambda members: members
) -> dict[str, Any]:
    """Decode a JSON object from an untrusted file. A repeated key is a `FormatError`.

    `what` names the data in error messages. `convert` is called with every decoded object, at any
    depth, and its result takes the object's place.
    """

    # The hook is Python code, so it also lets the event loop take the GIL during a long header.
    def build(pairs: list[tuple[str, Any]]) -> Any:
        members = dict(pairs)
        if len(members) != len(pairs):
            raise FormatError(f"{what} has a key twice")
        return convert(members)

    try:
        value = json.loads(data, object_pairs_hook=build)
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{what} is not a JSON object")
    return value
