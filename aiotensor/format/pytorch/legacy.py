"""Five pickles in a row, and then each storage after its length."""

import io
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.manifest import Extent, Manifest
from aiotensor.format.parsing import ObjectInfo, Parser, Span
from aiotensor.format.pytorch.pickles import CutShortError, Machine
from aiotensor.format.pytorch.values import Converter, Storage

_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_COUNT_NBYTES = 8


def looks_like(head: bytes) -> bool:
    if head.startswith(b"L119547037146038801333356L\n"):  # the same number, in protocols 0 and 1
        return True
    return head.startswith(b"\x80") and _MAGIC in (head[2:14], head[11:23])


def parse(stored: ObjectInfo) -> Parser:
    data = stored.head
    while True:  # no pickle says how long it is
        stream, machine = io.BytesIO(data), Machine()
        try:
            _, _, _, top, keys = (machine.run(stream) for _ in range(5))
            break
        except CutShortError:
            if len(data) == stored.size:
                raise
            limits.check("the size of the pickles", len(data), limits.PICKLE_NBYTES)
            data += yield Span(len(data), min(7 * len(data), stored.size - len(data)))
    extents = _extents(machine, keys, stream.tell(), stored)
    converter = Converter(partial(_extent_of, extents), machine.steps)
    structure = converter.tree_of(top)
    omitted = converter.omitted(machine.references)
    return Manifest("pytorch", structure, unverifiable="it has no checksums", omitted=omitted)


def _extents(machine: Machine, keys: Any, position: int, stored: ObjectInfo) -> dict[str, Extent]:
    sizes = {one.key: one.nbytes for one in filter(None, map(Storage.of, machine.references))}
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in sizes for k in keys):
        raise FormatError("the file lists a storage that its pickle does not have")
    extents = {}
    for key in keys:
        extents[key] = Extent(stored.name, position + _COUNT_NBYTES, sizes[key])
        position += _COUNT_NBYTES + sizes[key]
    if position != stored.size:
        cause = "is cut short" if position > stored.size else "has bytes after its last storage"
        raise FormatError(f"the file {cause}: expected {position:,} bytes, found {stored.size:,}")
    return extents


def _extent_of(extents: dict[str, Extent], storage: Storage, dtype: str) -> Extent:
    """In this layout the data is little-endian, whatever the machine was."""
    if storage.key not in extents or storage.nbytes > extents[storage.key].nbytes:
        raise FormatError(f"the file lacks the storage {storage.key!r}, or has less of it")
    return extents[storage.key]
