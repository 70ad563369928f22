"""The table of formats, and telling them apart."""

from collections.abc import Callable
from dataclasses import dataclass

from aiotensor.core.errors import FormatError
from aiotensor.format import burnpack, safetensors, shards, tvm
from aiotensor.format.encoding import OutputFiles, WriteSettings
from aiotensor.format.manifest import Tree
from aiotensor.format.native import reader as native_reader
from aiotensor.format.native import writer as native_writer
from aiotensor.format.onnx import reader as onnx_reader
from aiotensor.format.onnx import writer as onnx_writer
from aiotensor.format.parsing import ObjectInfo, Parser
from aiotensor.format.pytorch import archive, legacy
from aiotensor.format.tensorizer import reader as tensorizer


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    output: Callable[[Tree, WriteSettings], OutputFiles] | None = None
    save_options: tuple[str, ...] = ()
    """Those of `key`, `checksum` and `max_shard_bytes` that it can honour."""


NATIVE = Format("aiot", (".aiot",), native_writer.output, ("key", "checksum", "max_shard_bytes"))
SAFETENSORS = Format(
    "safetensors",
    (".safetensors", ".safetensors.index.json"),
    safetensors.output,
    ("checksum", "max_shard_bytes"),
)
FORMATS = {
    known.name: known
    for known in (
        NATIVE,
        SAFETENSORS,
        Format("burnpack", (".bpk",), burnpack.output),
        Format("onnx", (".onnx",), onnx_writer.output),
        Format("pytorch", (".pt", ".pth", "pytorch_model.bin")),
        Format("tensorizer", (".tensors",)),
        Format("tvm", (".params",), tvm.output),
    )
}

# In this order: a safetensors length can begin like JSON or ONNX, which have no magic.
_READERS = (
    ("aiot", native_reader),
    ("tensorizer", tensorizer),
    ("tvm", tvm),
    ("burnpack", burnpack),
    ("pytorch", archive),
    ("pytorch", legacy),
    ("safetensors", safetensors),
    (None, shards),
    ("onnx", onnx_reader),
)
_STRANGERS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "an HTML page, perhaps an error or a sign-in form",
    b"<html": "an HTML page, perhaps an error or a sign-in form",
    b"<?xml": "an XML document, perhaps a store's error message",
    b"gguf": "a GGUF file, which aiotensor does not read",
    b"\x89hdf": "an HDF5 file, which aiotensor does not read",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
    **{b"\x80%c" % protocol: "a pickle, but not one of torch.save" for protocol in (2, 3, 4, 5)},
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format must be one of {sorted(FORMATS)}, not {name!r}")
    return FORMATS[name]


def for_writing(path: str, name: str | None) -> Format:
    by_suffix = (known for known in FORMATS.values() if path.lower().endswith(known.suffixes))
    found = next(by_suffix, NATIVE) if name is None else named(name)
    if not found.output:
        writable = [known.name for known in FORMATS.values() if known.output]
        raise ValueError(f"aiotensor only reads the format {found.name}; it writes {writable}")
    return found


def parse(stored: ObjectInfo, only: Format | None) -> Parser:
    """Parse by content. With `only`, any other format of weights is an error."""
    for name, reader in _READERS:
        if reader.looks_like(stored.head):
            if only and name not in (None, only.name):
                raise FormatError(f"the format is {name}, not the one asked for")
            return (yield from reader.parse(stored))  # type: ignore[no-any-return]
    if not stored.size:
        raise FormatError("the file is empty")
    start = stored.head[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for magic, description in _STRANGERS.items():
        if start.startswith(magic):
            raise FormatError(f"this is {description}")
    if only is FORMATS["onnx"]:  # its fields may come in any order
        return (yield from onnx_reader.parse(stored))
    raise FormatError(f"not a known format: {stored.size:,} bytes, starting {stored.head[:16]!r}")
