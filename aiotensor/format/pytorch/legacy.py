"""The legacy layout of `torch.save`, which is not a zip archive.

A file starts with five pickles: a magic number, a version, facts about the machine, the saved
object, and the list of storage keys. Each storage follows, preceded by its element count.
"""

import io
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Extent, Manifest, Skipped
from aiotensor.format.parsing import ObjectInfo, Parser, ParseSteps, Span
from aiotensor.format.pytorch.pickles import CutShortError, PickleMachine
from aiotensor.format.pytorch.tensors import Storage
from aiotensor.format.pytorch.values import TreeBuilder

# torch's magic number, as pickle protocol 2 and later encode it.
_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_COUNT_NBYTES = 8  # the size of the element count before each storage


def looks_like(head: bytes) -> bool:
    if head.startswith(b"L119547037146038801333356L\n"):  # the magic number in protocols 0 and 1
        return True
    # The number follows the PROTO opcode, and from protocol 4 also a 9-byte FRAME opcode.
    return head.startswith(b"\x80") and _MAGIC in (head[2:14], head[11:23])


def parse(stored: ObjectInfo) -> Parser:
    data = stored.head
    # A pickle does not state its length, so retry with eight times the bytes until all five fit.
    while True:
        stream, machine = io.BytesIO(data), PickleMachine()
        try:
            _, _, _, root, keys = (machine.run(stream) for _ in range(5))
            break
        except CutShortError:
            if len(data) == stored.size:
                raise
            limits.check("the size of the pickles", len(data), limits.PICKLE_NBYTES)
            data += yield Span(len(data), min(7 * len(data), stored.size - len(data)))
    extents = _storage_extents(machine, keys, stream.tell(), stored)
    trailing = yield from _trailing_bytes(machine, extents, stream.tell(), stored)
    builder = TreeBuilder(partial(extent_of, extents), machine.steps)
    structure = builder.build(root)
    skipped = builder.skipped(structure, machine.references) + trailing
    return Manifest("pytorch", structure, unverifiable="it has no checksums", skipped=skipped)


def _storage_extents(
    machine: PickleMachine, keys: Any, position: int, stored: ObjectInfo
) -> dict[str, Extent]:
    """Return each storage's extent by key. The storages start at `position`, in order of `keys`."""
    storages = filter(None, map(Storage.of, machine.references))
    sizes = {storage.key: storage.nbytes for storage in storages}
    if not isinstance(keys, list) or not all(isinstance(k, str) and k in sizes for k in keys):
        raise FormatError("the file lists a storage that its pickle does not have")
    extents = {}
    for key in keys:
        extents[key] = Extent(stored.name, position + _COUNT_NBYTES, sizes[key])
        position += _COUNT_NBYTES + sizes[key]
    if position > stored.size:
        raise FormatError(
            f"the file is cut short: expected {position:,} bytes, found {stored.size:,}"
        )
    return extents


def _trailing_bytes(
    machine: PickleMachine, extents: dict[str, Extent], pickles_end: int, stored: ObjectInfo
) -> ParseSteps[list[Skipped]]:
    """Describe the bytes after the last storage, which `torch.load` ignores, if there are any."""
    key, last = max(extents.items(), key=lambda item: item[1].offset, default=(None, None))
    end = last.offset + last.nbytes if last else pickles_end
    if end == stored.size:
        return []
    if last:
        # Bytes that were inserted earlier would have moved the data, and nothing else shows that.
        storages = filter(None, map(Storage.of, machine.references))
        width = next(ITEMSIZE[storage.dtype] for storage in storages if storage.key == key)
        count = yield Span(last.offset - _COUNT_NBYTES, _COUNT_NBYTES)
        if int.from_bytes(count, "little") * width != last.nbytes:
            raise FormatError(
                f"the file is damaged: it has {stored.size - end:,} bytes too many, and its last "
                "storage is not in its place"
            )
    advice = (
        f"if they are another checkpoint, copy them to a file of their own; otherwise check where "
        f"they came from, and truncate the file to {end} bytes"
    )
    return [Skipped(f"{stored.size - end:,} bytes after the last storage", advice)]


def extent_of(extents: dict[str, Extent], storage: Storage, dtype: str) -> Extent:
    """Return a storage's extent. `dtype` is unused, because this layout is always little-endian."""
    if storage.key not in extents or storage.nbytes > extents[storage.key].nbytes:
        raise FormatError(f"the file lacks the storage {storage.key!r}, or has less of it")
    return extents[storage.key]
