"""Parsing the prologue and the index of a tensorizer file.

A tensor's hashes and encryption parameters are not in the index, but in the header of its record.
That header is read only when the tensor is.
"""

import json
import re
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, tree
from aiotensor.format.cursor import Cursor, decode_name, run_in_memory
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import (
    Extent,
    Manifest,
    RecordHeader,
    Skipped,
    TensorEntry,
    Tree,
    big_endian_decoder,
    tensor_nbytes,
)
from aiotensor.format.parsing import ObjectInfo, Parser, ParseSteps, Span
from aiotensor.format.tensorizer import records
from aiotensor.format.tensorizer.records import IndexEntry
from aiotensor.format.trailing import trailing_bytes

_MAGIC = b"|TZR|"
_END_MARKER = bytes(8)  # follows the last record
# The file's feature flags. With _TAGGED, each index entry starts with a tag that gives its layout.
_ENCRYPTED, _TAGGED = 1, 2
_FLAGS_BY_VERSION = {4: _ENCRYPTED, 5: _ENCRYPTED | _TAGGED}
# The tags of an entry whose dimensions are 32-bit and 64-bit integers.
_SHORT_DIMS_TAG, _LONG_DIMS_TAG = 1, 5
_MAX_RECORD_HEADER_NBYTES = 16 << 20
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def looks_like(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def parse(stored: ObjectInfo) -> Parser:
    cursor = Cursor(stored)
    _, version, raw_flags, _, _, count, index_nbytes = yield from cursor.unpack("5sI32sQQQQ")
    flags = int.from_bytes(raw_flags, "little")
    if not 1 <= version <= 5:
        raise FormatError(
            f"tensorizer's data version {version} is unknown; this release reads 1 to 5"
        )
    if flags & ~_FLAGS_BY_VERSION.get(version, 0):
        raise FormatError(f"the file has the unknown flags {flags:#x}")
    is_encrypted = version == 3 or bool(flags & _ENCRYPTED)
    limits.check("the tensor count", count, limits.TENSORS)
    index = Cursor.from_bytes((yield from cursor.read(index_nbytes)))
    index_entries = [
        run_in_memory(_read_index_entry(index, bool(flags & _TAGGED))) for _ in range(count)
    ]
    # Any space that remains in the index is zero.
    unused = run_in_memory(index.read(index.size - index.position))
    if unused.count(0) != len(unused):
        raise FormatError("the index has more entries than the file says")
    position = cursor.position
    for listed in index_entries:
        if listed.header_offset != position or listed.data_offset <= position:
            raise FormatError(f"the record of {listed.label!r} overlaps another or leaves a gap")
        limits.check("a record's header", listed.data_offset - position, _MAX_RECORD_HEADER_NBYTES)
        position = listed.data_offset + listed.nbytes
        if position > stored.size:
            raise FormatError(f"the file is cut short: it ends before tensor {listed.label!r} does")
    skipped = yield from _check_end(stored.size, position, count)
    key = (yield from records.unlock(index_entries)) if is_encrypted else None
    structure = _build_tree(
        [(_tree_path(listed), _tensor_entry(listed, stored.name, key)) for listed in index_entries]
    )
    tree.check_names(structure)
    return Manifest(
        "tensorizer",
        structure,
        unverifiable=f"no hash covers the {skipped[0].what}" if skipped else None,
        is_encrypted=is_encrypted,
        skipped=skipped,
    )


def _check_end(size: int, records_end: int, count: int) -> ParseSteps[list[Skipped]]:
    """Account for the bytes after the last record that the index lists.

    No hash covers the prologue or the index, so only the file's size shows that they lost tensors.
    """
    end = records_end + len(_END_MARKER)
    if size <= end:  # `to_redis` does not store the marker
        return []
    if not count or (yield Span(records_end, len(_END_MARKER))) != _END_MARKER:
        raise FormatError(
            f"the index lists {count:,} tensors, but {size - records_end:,} more bytes follow "
            "them: the file's header is damaged, or its writer did not finish"
        )
    return [trailing_bytes(size, end)]


def _read_index_entry(index: Cursor, is_tagged: bool) -> ParseSteps[IndexEntry]:
    (tag,) = (yield from index.unpack("I")) if is_tagged else (_SHORT_DIMS_TAG,)
    if tag not in (_SHORT_DIMS_TAG, _LONG_DIMS_TAG):
        raise FormatError(f"the index has an entry of the unknown kind {tag}")
    name = yield from index.read_prefixed("H")
    (kind,) = yield from index.unpack("B")
    dtype = yield from index.read_prefixed("B")
    (rank,) = yield from index.unpack("B")
    dims_layout = f"{rank}{'Q' if tag == _LONG_DIMS_TAG else 'I'}"
    shape = yield from index.unpack(dims_layout)
    return IndexEntry(name, kind, dtype, dims_layout, shape, *(yield from index.unpack("QQQ")))


def _tensor_entry(listed: IndexEntry, source: str, key: bytes | None) -> TensorEntry:
    dtype = _dtype_name(listed)
    nbytes = tensor_nbytes(dtype, listed.shape)
    if listed.nbytes not in (0, nbytes):
        raise FormatError(
            f"tensor {listed.label!r} has {listed.nbytes:,} bytes, but its shape needs {nbytes:,}"
        )
    decoder = big_endian_decoder(dtype, nbytes) if listed.dtype.startswith(b">") else None
    bare_extent = Extent(source, listed.data_offset, listed.nbytes, decoder=decoder)
    header = RecordHeader(
        listed.header_offset,
        listed.data_offset - listed.header_offset,
        partial(records.extent_from, listed, bare_extent, key),
        is_checked=True,
        is_only_a_check=key is None,
    )
    extent = Extent(source, listed.data_offset, listed.nbytes, decoder=decoder, header=header)
    return TensorEntry(dtype, listed.shape, nbytes, extent, is_meta=nbytes > listed.nbytes)


def _dtype_name(listed: IndexEntry) -> str:
    """Return torch's name for a stored dtype.

    The stored form is a NumPy type string such as "<f4". For a dtype that NumPy lacks, a zero byte
    and torch's name follow it.
    """
    found = re.fullmatch(r"[<>|=]([a-zV])(\d\d?)(?:\0torch\.(\w+))?", listed.dtype.decode("latin1"))
    if found:
        kind, width = found[1], int(found[2])
        name = found[3] or ("bool" if kind == "b" else f"{_NUMPY_KINDS.get(kind)}{8 * width}")
        if ITEMSIZE.get(name) == width:
            return name
    raise FormatError(f"tensor {listed.label!r} has the unknown dtype {listed.dtype!r}")


def _tree_path(listed: IndexEntry) -> list[Any]:
    """Return the keys that lead to a tensor. A nested name is the byte 0x1E and a JSON array."""
    if not listed.name.startswith(b"\x1e"):
        return [decode_name(listed.name)]
    try:
        path = json.loads(listed.name[1:])
    except (ValueError, RecursionError):
        path = None
    if not isinstance(path, list) or not path or any(type(key) not in (str, int) for key in path):
        raise FormatError(f"the nested name {listed.label!r} is malformed")
    limits.check("the nesting depth", len(path), limits.NESTING)
    return path


def _build_tree(leaves: list[tuple[list[Any], TensorEntry]]) -> Tree:
    """Return the tree that has each entry at its path."""
    root: dict[Any, Any] = {}
    for path, entry in leaves:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or node.setdefault(path[-1], entry) is not entry:
            raise FormatError(f"two tensors have the name {'.'.join(map(str, path))!r}")
    return _with_lists(root)


def _with_lists(node: Tree) -> Tree:
    """Return a copy in which every dict with the keys 0 to n - 1 has become a list."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    is_list = children and children.keys() == set(range(len(children)))
    return [children[position] for position in range(len(children))] if is_list else children
