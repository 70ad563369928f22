"""The table of formats, and detecting a file's format from its content.

To add a format, write a module with `looks_like` and `parse` (and `output`, if the format can be
written), add a row to `_TABLE`, and give its extension to `folders`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from aiotensor.core.errors import FormatError
from aiotensor.format import burnpack, gguf, safetensors, shards, tvm
from aiotensor.format.dcp import reader as dcp_reader
from aiotensor.format.encoding import OutputFiles, WriteSettings
from aiotensor.format.manifest import Tree
from aiotensor.format.native import reader as native_reader
from aiotensor.format.native import writer as native_writer
from aiotensor.format.onnx import reader as onnx_reader
from aiotensor.format.onnx import writer as onnx_writer
from aiotensor.format.parsing import ObjectInfo, Parser
from aiotensor.format.pytorch import archive, legacy, tar
from aiotensor.format.tensorizer import reader as tensorizer_reader


class FormatReader(Protocol):
    """A module that recognizes and parses one kind of file."""

    def looks_like(self, head: bytes) -> bool:
        """Return True if a file that starts with `head` is for this reader."""

    def parse(self, stored: ObjectInfo) -> Parser:
        """Return a generator that asks for the bytes it needs, and returns the manifest."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """One row of the table of formats."""

    name: str
    """The value of the `format` option."""
    suffixes: tuple[str, ...]
    """The endings of a destination's path that select this format when saving."""
    readers: tuple[FormatReader, ...]
    detection_rank: int
    """Readers are tried in ascending order of rank.

    Formats with a magic number come first. safetensors, the JSON shard index and ONNX have none.
    safetensors is the first of the three, because its header length can begin like the other two.
    """
    output: Callable[[Tree, WriteSettings], OutputFiles] | None = None
    """The writer, which lays out the files of a save. It is None for a format that is only read."""
    save_options: tuple[str, ...] = ()
    """The options, of those that only some formats have, which the writer supports."""


# Messages and the command line list the writable formats in the order of these rows.
_TABLE = (
    Format(
        name="aiot",
        suffixes=(".aiot",),
        readers=(native_reader,),
        detection_rank=1,
        output=native_writer.output,
        save_options=("key", "checksum", "max_shard_bytes", "compress", "base", "sign"),
    ),
    Format(
        name="safetensors",
        suffixes=(".safetensors", ".safetensors.index.json"),
        readers=(safetensors,),
        detection_rank=6,
        output=safetensors.output,
        save_options=("checksum", "max_shard_bytes"),
    ),
    Format(
        name="burnpack",
        suffixes=(".bpk",),
        readers=(burnpack,),
        detection_rank=4,
        output=burnpack.output,
    ),
    Format(
        name="onnx",
        suffixes=(".onnx",),
        readers=(onnx_reader,),
        detection_rank=8,
        output=onnx_writer.output,
    ),
    Format(
        name="pytorch",
        suffixes=(".pt", ".pth", "pytorch_model.bin"),
        readers=(archive, legacy, tar),
        detection_rank=5,
    ),
    Format(
        name="tensorizer",
        suffixes=(".tensors",),
        readers=(tensorizer_reader,),
        detection_rank=2,
    ),
    Format(
        name="tvm",
        suffixes=(".params",),
        readers=(tvm,),
        detection_rank=3,
        output=tvm.output,
    ),
    Format(name="gguf", suffixes=(), readers=(gguf,), detection_rank=0),
    Format(name="dcp", suffixes=(), readers=(dcp_reader,), detection_rank=0),
)
# The JSON shard index has no row, because it takes the format of its shards.
_SHARD_INDEX_RANK = 7

FORMATS = {format.name: format for format in _TABLE}
NATIVE = FORMATS["aiot"]


def _readers_in_detection_order() -> list[tuple[str | None, FormatReader]]:
    """Return every reader with its format's name, which is None for the shard index."""
    ranked: list[tuple[int, str | None, FormatReader]] = [(_SHARD_INDEX_RANK, None, shards)]
    for format in _TABLE:
        ranked += [(format.detection_rank, format.name, reader) for reader in format.readers]
    return [(name, reader) for _, name, reader in sorted(ranked, key=lambda item: item[0])]


_READERS = _readers_in_detection_order()

# Files that are often mistaken for a checkpoint: how each starts, in lower case, and what it is.
_OTHER_CONTENT = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "an HTML page, perhaps an error or a sign-in form",
    b"<html": "an HTML page, perhaps an error or a sign-in form",
    b"<?xml": "an XML document, perhaps a store's error message",
    b"\x89hdf": "an HDF5 file, which aiotensor does not read",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
    **{b"\x80%c" % protocol: "a pickle, but not one of torch.save" for protocol in (2, 3, 4, 5)},
}


def named(name: str) -> Format:
    """Return the format with this name, or raise `ValueError`."""
    if name not in FORMATS:
        raise ValueError(f"format must be one of {sorted(FORMATS)}, not {name!r}")
    return FORMATS[name]


def for_writing(path: str, name: str | None) -> Format:
    """Return the format to save in: the one named, else the one for the suffix, else native.

    Raises `ValueError` if that format cannot be written.
    """
    by_suffix = (format for format in FORMATS.values() if path.lower().endswith(format.suffixes))
    found = next(by_suffix, NATIVE) if name is None else named(name)
    if not found.output:
        writable = [format.name for format in FORMATS.values() if format.output]
        raise ValueError(f"aiotensor only reads the format {found.name}; it writes {writable}")
    return found


def parse(stored: ObjectInfo, only: Format | None) -> Parser:
    """Detect the object's format from its content, and parse it.

    If `only` is given, any other format is a `FormatError`. A shard index is always accepted,
    because the caller parses each shard with the same `only`.
    """
    for name, reader in _READERS:
        if reader.looks_like(stored.head):
            if only and name not in (None, only.name):
                raise FormatError(f"the format is {name}, not the one asked for")
            return (yield from reader.parse(stored))
    if not stored.size:
        raise FormatError("the file is empty")
    start = stored.head[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()  # without a UTF-8 BOM
    for magic, description in _OTHER_CONTENT.items():
        if start.startswith(magic):
            raise FormatError(f"this is {description}")
    # ONNX is detected by its usual first field, but its fields may come in any order.
    if only is FORMATS["onnx"]:
        return (yield from onnx_reader.parse(stored))
    raise FormatError(f"not a known format: {stored.size:,} bytes, starting {stored.head[:16]!r}")
