"""The prologue and the index. Hashes and ciphers are in each record's header, read when needed."""

import json
import re
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import decoders, limits, tree
from aiotensor.format.cursor import Cursor, at_once, text_of
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Extent, Header, Manifest, TensorEntry, Tree, tensor_nbytes
from aiotensor.format.parsing import ObjectInfo, Parser, ParseSteps
from aiotensor.format.tensorizer import records
from aiotensor.format.tensorizer.records import Listed

_MAGIC = b"|TZR|"
_ENCRYPTED, _TAGGED = 1, 2
_LONG_DIMS_TAG = 5
_RECORD_HEADER_NBYTES = 16 << 20
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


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
    if flags & ~({4: _ENCRYPTED, 5: _ENCRYPTED | _TAGGED}.get(version, 0)):
        raise FormatError(f"the file has the unknown flags {flags:#x}")
    is_encrypted = version == 3 or bool(flags & _ENCRYPTED)
    limits.check("the tensor count", count, limits.TENSORS)
    index = Cursor.over((yield from cursor.read(index_nbytes)))
    listed = [at_once(_listed(index, bool(flags & _TAGGED))) for _ in range(count)]
    if any(at_once(index.read(min(8, index.size - index.position)))):
        raise FormatError("the index has more entries than the file says")
    position = cursor.position
    for one in listed:
        if one.header_offset != position or one.data_offset <= position:
            raise FormatError(f"the record of {one.label!r} overlaps another or leaves a gap")
        limits.check("a record's header", one.data_offset - position, _RECORD_HEADER_NBYTES)
        position = one.data_offset + one.nbytes
        if position > stored.size:
            raise FormatError(f"the file is cut short: it ends before tensor {one.label!r} does")
    key = (yield from records.unlock(listed)) if is_encrypted else None
    structure = _tree([(_path(one), _entry(one, stored.name, key)) for one in listed])
    tree.check_names(structure)
    return Manifest("tensorizer", structure, is_encrypted=is_encrypted)


def _listed(index: Cursor, is_tagged: bool) -> ParseSteps[Listed]:
    (tag,) = (yield from index.unpack("I")) if is_tagged else (1,)
    if tag not in (1, _LONG_DIMS_TAG):
        raise FormatError(f"the index has an entry of the unknown kind {tag}")
    name = yield from index.sized("H")
    (kind,) = yield from index.unpack("B")
    dtype = yield from index.sized("B")
    (rank,) = yield from index.unpack("B")
    dims_layout = f"{rank}{'Q' if tag == _LONG_DIMS_TAG else 'I'}"
    shape = yield from index.unpack(dims_layout)
    return Listed(name, kind, dtype, dims_layout, shape, *(yield from index.unpack("QQQ")))


def _entry(one: Listed, source: str, key: bytes | None) -> TensorEntry:
    dtype = _dtype(one)
    nbytes = tensor_nbytes(dtype, one.shape)
    if one.nbytes not in (0, nbytes):
        raise FormatError(
            f"tensor {one.label!r} has {one.nbytes:,} bytes, but its shape needs {nbytes:,}"
        )
    decoder = decoders.from_big_endian(dtype, nbytes) if one.dtype.startswith(b">") else None
    plain = Extent(source, one.data_offset, one.nbytes, decoder=decoder)
    header = Header(
        one.header_offset,
        one.data_offset - one.header_offset,
        partial(records.extent_from, one, plain, key),
        is_checked=True,
        is_only_a_check=key is None,
    )
    extent = Extent(source, one.data_offset, one.nbytes, decoder=decoder, header=header)
    return TensorEntry(dtype, one.shape, nbytes, extent, is_meta=nbytes > one.nbytes)


def _dtype(one: Listed) -> str:
    found = re.fullmatch(r"[<>|=]([a-zV])(\d\d?)(?:\0torch\.(\w+))?", one.dtype.decode("latin1"))
    if found:
        kind, width = found[1], int(found[2])
        name = found[3] or ("bool" if kind == "b" else f"{_KINDS.get(kind)}{8 * width}")
        if ITEMSIZE.get(name) == width:
            return name
    raise FormatError(f"tensor {one.label!r} has the unknown dtype {one.dtype!r}")


def _path(one: Listed) -> list[Any]:
    if not one.name.startswith(b"\x1e"):
        return [text_of(one.name)]
    try:
        path = json.loads(one.name[1:])
    except (ValueError, RecursionError):
        path = None
    if not isinstance(path, list) or not path or any(type(key) not in (str, int) for key in path):
        raise FormatError(f"the nested name {one.label!r} is malformed")
    limits.check("the nesting depth", len(path), limits.NESTING)
    return path


def _tree(leaves: list[tuple[list[Any], TensorEntry]]) -> Tree:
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
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    is_list = children and children.keys() == set(range(len(children)))
    return [children[position] for position in range(len(children))] if is_list else children
