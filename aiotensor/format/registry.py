"""The table of formats, and telling them apart."""

from collections.abc import Callable
from dataclasses import dataclass

from aiotensor._errors import FormatError
from aiotensor.format import safetensors, shards
from aiotensor.format.encoding import Output, Settings
from aiotensor.format.manifest import Tree
from aiotensor.format.native import reader, writer
from aiotensor.format.parsing import Parser, Stored


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    looks_like: Callable[[bytes], bool]
    parse: Callable[[Stored], Parser]
    output: Callable[[Tree, Settings], Output] | None = None
    save_options: tuple[str, ...] = ()
    """Those of `key`, `checksum` and `max_shard_bytes` that it can honour."""


NATIVE = Format(
    "aiot",
    (".aiot",),
    reader.looks_like,
    reader.parse,
    writer.output,
    ("key", "checksum", "max_shard_bytes"),
)
SAFETENSORS = Format(
    "safetensors",
    (".safetensors", ".safetensors.index.json"),
    safetensors.looks_like,
    safetensors.parse,
    safetensors.output,
    ("checksum", "max_shard_bytes"),
)
FORMATS = {known.name: known for known in (NATIVE, SAFETENSORS)}

_STRANGERS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<!doctype html": "an HTML page, perhaps an error or a sign-in form",
    b"<html": "an HTML page, perhaps an error or a sign-in form",
    b"<?xml": "an XML document, perhaps a store's error message",
    b"gguf": "a GGUF file, which aiotensor does not read",
    b"pk\x03\x04": "a zip archive, such as torch.save writes, which aiotensor does not read",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format must be one of {sorted(FORMATS)}, not {name!r}")
    return FORMATS[name]


def for_writing(path: str, name: str | None) -> Format:
    if name is not None:
        return named(name)
    by_suffix = (known for known in FORMATS.values() if path.lower().endswith(known.suffixes))
    return next(by_suffix, NATIVE)


def parse(stored: Stored, only: Format | None) -> Parser:
    """Parse by content. With `only`, any other format of weights is an error."""
    for known in FORMATS.values():
        if known.looks_like(stored.head):
            if only not in (None, known):
                raise FormatError(f"the format is {known.name}, not the one asked for")
            return (yield from known.parse(stored))
    if shards.looks_like(stored.head):
        return (yield from shards.parse(stored))
    if not stored.size:
        raise FormatError("the file is empty")
    start = stored.head[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for magic, description in _STRANGERS.items():
        if start.startswith(magic):
            raise FormatError(f"this is {description}")
    raise FormatError(f"not a known format: {stored.size:,} bytes, starting {stored.head[:16]!r}")
