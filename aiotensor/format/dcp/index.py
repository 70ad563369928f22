"""Decoding `.metadata`, which is a pickle of torch's `Metadata` class."""

import io
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec import Struct

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.manifest import tensor_nbytes
from aiotensor.format.pytorch.pickles import DICT, Call, Global, PickleMachine

MAX_STEPS = 20_000_000
"""The limit on the opcodes of a folder's index, or indexes. A chunk takes about 60."""

_MAGIC = re.compile(
    rb"\x80[\x02-\x05].{1,11}torch\.distributed\.checkpoint\.metadata.{1,3}Metadata", re.DOTALL
)

Path: TypeAlias = tuple[str | int, ...]
"""The dict keys and list positions that lead to a value in the saved tree."""


class Location(Struct, frozen=True, order=True, gc=False):
    """The byte range of an item in a data file."""

    file: str
    offset: int
    nbytes: int


class Chunk(Struct, frozen=True, gc=False):
    """A rectangular part of a tensor, written by one rank."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    location: Location


@dataclass
class TensorRecord:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]
    """The chunks that have elements."""


@dataclass
class ValueRecord:
    """A value that is not a tensor. It may contain tensors, as a tuple can."""

    path: Path
    location: Location


@dataclass
class Index:
    records: dict[str, TensorRecord | ValueRecord]
    """By the flat name that torch gave each."""
    locations: list[Location]
    """Every range that the index lists, including those of empty chunks."""
    steps: int
    """The number of opcodes in the pickle."""


def looks_like(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


def decode(data: bytes, max_steps: int) -> Index:
    """Decode an index, and check its types. The caller checks that the chunks fit together."""
    stream, machine = io.BytesIO(data), PickleMachine(max_steps)
    root = machine.run(stream)
    if stream.tell() != len(data):
        raise FormatError(f"the index has {len(data) - stream.tell():,} bytes after its pickle")
    try:
        return _Decoder(machine.steps).decode(root)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FormatError(
            "the index is damaged, or is not one that torch's FileSystemWriter writes"
        ) from None


class _Decoder:
    """Turns the description of a pickle into an `Index`. Malformed input raises built-in errors."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._visited = 0
        self._name_chars = 0
        self._locations: dict[tuple[str, str], Location] = {}

    def decode(self, root: Any) -> Index:
        fields = self._fields(root, "Metadata")
        for key, info in self._pairs(fields["storage_data"]):
            item = self._fields(key, "MetadataIndex")
            name, corner = self._name(item["fqn"]), item.get("offset")
            corner = None if corner is None else _lengths(corner)
            self._locations[name, str(corner)] = self._location(name, info)
        # The default planner records the paths. Other planners keep nothing here, or other things.
        planner_data = fields.get("planner_data")
        is_dict = isinstance(planner_data, Call) and planner_data.function == DICT
        paths = self._members(planner_data) if is_dict else {}
        pairs = self._pairs(fields["state_dict_metadata"])
        limits.check("the tensor count", len(pairs), limits.TENSORS)
        records = {}
        for key, node in pairs:
            name = self._name(key)
            records[name] = self._record(name, node, self._path(name, paths.get(name)))
        if len(records) != len(pairs):
            raise ValueError
        unlisted = {name for name, _ in self._locations} - records.keys()
        locations = [place for (name, _), place in self._locations.items() if name not in unlisted]
        return Index(records, locations, self._steps)

    def _record(self, name: str, node: Any, path: Path) -> TensorRecord | ValueRecord:
        if _class_name(node) == "BytesStorageMetadata":
            return ValueRecord(path, self._locations[name, str(None)])
        fields = self._fields(node, "TensorStorageMetadata")
        match fields["properties"]:
            case Call(state=(Global(dtype_name), *_)):
                dtype = dtype_name.removeprefix("torch.")
            case _:
                raise ValueError
        record = TensorRecord(path, dtype, _lengths(fields["size"]), [])
        tensor_nbytes(dtype, record.shape)
        self._visit(len(fields["chunks"]))
        for chunk_node in fields["chunks"]:
            chunk = self._fields(chunk_node, "ChunkStorageMetadata")
            corner, shape = _lengths(chunk["offsets"]), _lengths(chunk["sizes"])
            if 0 not in shape:
                record.chunks.append(Chunk(corner, shape, self._locations[name, str(corner)]))
        return record

    def _location(self, name: str, node: Any) -> Location:
        fields = self._fields(node, "_StorageInfo")
        if fields.get("transform_descriptors"):
            raise FormatError(
                f"{name[:200]!r} was written through an extension such as compression, which "
                "aiotensor cannot undo; save the checkpoint again without `_extensions`"
            )
        offset, nbytes = _counts((fields["offset"], fields["length"]))
        return Location(self._name(fields["relative_path"]), offset, nbytes)

    def _path(self, name: str, node: Any) -> Path:
        """Return the path of a value. Without a usable one, its flat name is a top-level key."""
        if not isinstance(node, tuple) or not node or not isinstance(node[0], str):
            return (name,)
        limits.check("the nesting depth", len(node), limits.NESTING)
        path = tuple(self._name(key) if isinstance(key, str) else _counts([key])[0] for key in node)
        if ".".join(map(str, path)) != name:
            raise FormatError(f"the index gives {name[:200]!r} a path that is not its name")
        return path

    def _name(self, node: Any) -> str:
        if not isinstance(node, str):
            raise TypeError
        self._name_chars += len(node)
        limits.check("the length of all names together", self._name_chars, limits.NAME_CHARS)
        return node

    def _fields(self, node: Any, class_name: str) -> dict[str, Any]:
        """Return the attributes of a pickled instance of one of torch's classes."""
        if _class_name(node) != class_name:
            raise ValueError
        return self._members(node.state)

    def _members(self, node: Any) -> dict[str, Any]:
        # Only strings are hashed, because hashing a deeply nested tuple overflows the stack.
        return {key: value for key, value in self._pairs(node) if isinstance(key, str)}

    def _pairs(self, node: Any) -> list[tuple[Any, Any]]:
        """Return the items of a pickled dict."""
        self._visit(len(node.items))
        return list(zip(node.items[::2], node.items[1::2], strict=True))

    def _visit(self, count: int) -> None:
        """Bound the work. A pickle can refer to one large container any number of times."""
        self._visited += count
        what = "the number of values, shared ones counted each time,"
        limits.check(what, self._visited, 4 * self._steps)


def _class_name(node: Any) -> str:
    name: str = node.function.name
    return name.rpartition(".")[2]


def _lengths(node: Any) -> tuple[int, ...]:
    """Return a `torch.Size`, or a plain sequence of lengths."""
    lengths = node.arguments[0] if isinstance(node, Call) else node
    limits.check("a tensor's rank", len(lengths), limits.RANK)
    return _counts(lengths)


def _counts(values: Any) -> tuple[int, ...]:
    if any(type(value) is not int or not 0 <= value <= limits.TENSOR_NBYTES for value in values):
        raise ValueError
    return tuple(values)
