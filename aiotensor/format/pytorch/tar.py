"""The tar layout, which `torch.save` wrote before 2017. Early ResNet weights were published in it.

The archive has four members:

- `sys_info`: a pickle with facts about the machine.
- `pickle`: the saved object, in which each tensor and storage is a persistent id.
- `storages`: a pickled count. Then for each storage, a pickled `(key, device, class)`, an element
  count and the elements. Then a pickled list of the storages that are views of others.
- `tensors`: a pickled count. Then for each tensor, a pickled `(key, storage key, class)`, and as
  64-bit integers its rank, shape, strides and offset.
"""

import io
import re
import tarfile
from functools import partial
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.core.warnings import list_names
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor
from aiotensor.format.manifest import Extent, Manifest, Skipped
from aiotensor.format.parsing import ObjectInfo, Parser, ParseSteps
from aiotensor.format.pytorch.legacy import extent_of
from aiotensor.format.pytorch.pickles import Call, Global, PickleMachine, Reference
from aiotensor.format.pytorch.tensors import Storage
from aiotensor.format.pytorch.values import TreeBuilder

_BLOCK_NBYTES = tarfile.BLOCKSIZE
_MEMBERS = ("pickle", "storages", "tensors")
_PAX_SIZE = re.compile(rb"^\d+ size=(\d{1,19})$", re.MULTILINE)


def looks_like(head: bytes) -> bool:
    return head[257:262] == b"ustar" and _header(head[:_BLOCK_NBYTES]) is not None


def parse(stored: ObjectInfo) -> Parser:
    members, skipped = yield from _read_members(stored)
    if not members.keys() >= set(_MEMBERS):
        raise FormatError(
            f"this is a tar archive of {list_names(list(members))}, which torch.save did not "
            "write; extract the checkpoint from it"
        )
    if others := [name for name in members if name not in (*_MEMBERS, "sys_info")]:
        skipped.append(Skipped(f"the tar members {list_names(others)}", "extract them with tar"))
    machine = PickleMachine()
    pickle, storages, tensors = (_Member(stored, name, members[name], machine) for name in _MEMBERS)
    extents: dict[str, Extent] = {}
    objects = yield from _read_storages(storages, extents)
    objects |= yield from _read_tensors(tensors, objects)
    machine.references.clear()
    root = yield from pickle.read_last_pickle()
    _link(machine.references, objects)
    builder = TreeBuilder(partial(extent_of, extents), machine.steps)
    structure = builder.build(root)
    skipped += builder.skipped(structure, machine.references)
    if unused := _unused_storages(extents, machine.references):
        what = f"{unused:,} storages to which the pickle does not refer"
        skipped.append(Skipped(what, "they have no names, and torch.load drops them too"))
    return Manifest("pytorch", structure, unverifiable="it has no checksums", skipped=skipped)


def _header(block: bytes) -> tarfile.TarInfo | None:
    try:
        return tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except (tarfile.HeaderError, ValueError):
        return None


def _read_members(stored: ObjectInfo) -> ParseSteps[tuple[dict[str, range], list[Skipped]]]:
    """Return the offsets of each member's data, and what follows the archive."""
    cursor, members = Cursor(stored), {}
    pax_size, count = None, 0
    # The archive ends with two blocks of zeros, and then zeros up to a multiple of 20 blocks.
    while any(block := (yield from cursor.read(_BLOCK_NBYTES))):
        count += 1
        limits.check("the number of members of the tar archive", count, limits.TAR_MEMBERS)
        header = _header(block)
        if header is None or header.name in members:
            raise FormatError("the tar archive has a damaged or repeated header")
        if header.type == tarfile.XHDTYPE:
            limits.check("an extended tar header's size", header.size, limits.TAR_RECORD_NBYTES)
            # A size of 8 GiB or more does not fit in the next header.
            found = _PAX_SIZE.search((yield from cursor.read(header.size)))
            pax_size = int(found[1]) if found else None
        else:
            start = cursor.skip(header.size if pax_size is None else pax_size)
            members[header.name], pax_size = range(start, cursor.position), None
        cursor.skip(-cursor.position % _BLOCK_NBYTES)
    start = cursor.position
    end = start + _BLOCK_NBYTES + -(start + _BLOCK_NBYTES) % tarfile.RECORDSIZE
    padding = yield from cursor.read(min(end, stored.size) - start)
    end = start + len(padding) - len(padding.lstrip(b"\0"))
    if end == stored.size:
        return members, []
    advice = f"truncate the file to {end} bytes to be rid of them"
    return members, [Skipped(f"{stored.size - end:,} bytes after the tar archive", advice)]


class _Member(Cursor):
    """A cursor that reads one member of the archive."""

    def __init__(self, stored: ObjectInfo, name: str, span: range, machine: PickleMachine) -> None:
        super().__init__(stored)
        self.position, self.size = span.start, span.stop
        self.source = stored.name
        self._name, self._machine = name, machine

    def read_pickle(self, max_nbytes: int = limits.TAR_RECORD_NBYTES) -> ParseSteps[Any]:
        """Read a pickle, whose length is known only at its end."""
        start = self.position
        stream = io.BytesIO((yield from self.read(min(max_nbytes, self.size - start))))
        value = self._machine.run(stream)
        self.position = start + stream.tell()
        return value

    def read_last_pickle(self) -> ParseSteps[Any]:
        limits.check("the size of a pickle", self.size - self.position, limits.PICKLE_NBYTES)
        value = yield from self.read_pickle(limits.PICKLE_NBYTES)
        self.check_at_end()
        return value

    def read_count(self) -> ParseSteps[int]:
        count = yield from self.read_pickle()
        if type(count) is not int or not 0 <= count <= limits.TENSOR_NBYTES:
            raise self.malformed()
        limits.check(f"the number of {self._name}", count, limits.TENSORS)
        return count

    def check_at_end(self) -> None:
        if self.position != self.size:
            raise self.malformed()

    def malformed(self) -> FormatError:
        return FormatError(
            f"the tar member {self._name!r} is damaged before byte {self.position:,}"
        )


def _key(key: int) -> str:
    """Return a key as the persistent ids have it. It was the object's address in memory."""
    if key.bit_length() > 64:
        raise FormatError("the tar archive has a key that is out of range")
    return str(key)


def _read_storages(member: _Member, extents: dict[str, Extent]) -> ParseSteps[dict[str, Any]]:
    """Fill `extents`. Return each storage by key, as the legacy layout would refer to it."""
    storages: dict[str, Reference] = {}
    for _ in range((yield from member.read_count())):
        match (yield from member.read_pickle()):
            case (int(key), _, Global() as kind) if _key(key) not in storages:
                (count,) = yield from member.unpack("Q")
                storages[_key(key)] = Reference(("storage", kind, _key(key), "cpu", count))
                storage = Storage.of(storages[_key(key)])
                assert storage
                offset = member.skip(storage.nbytes)
                extents[storage.key] = Extent(member.source, offset, storage.nbytes)
            case _:
                raise member.malformed()
    views = yield from member.read_last_pickle()
    if not isinstance(views, list):
        raise member.malformed()
    for view in views:
        match view:
            case (int(key), int(base), int(offset), int(count)) if _key(base) in extents:
                fields = storages[_key(base)].fields[:5]
                storages[_key(key)] = Reference((*fields, (key, offset, count)))
            case _:
                raise member.malformed()
    return storages


def _read_tensors(member: _Member, storages: dict[str, Any]) -> ParseSteps[dict[str, Any]]:
    """Return each tensor by key, as the call that later layouts would have for it."""
    tensors = {}
    for _ in range((yield from member.read_count())):
        match (yield from member.read_pickle()):
            case (int(key), int(storage), _) if _key(storage) in storages:
                (rank,) = yield from member.unpack("I4x")  # the other 4 bytes are not always zero
                limits.check("a tensor's rank", rank, limits.RANK)
                *numbers, offset = yield from member.unpack(f"{2 * rank + 1}q")
                arguments = storages[_key(storage)], offset, numbers[:rank], numbers[rank:]
                tensors[_key(key)] = Call(Global("torch._utils._rebuild_tensor"), arguments)
            case _:
                raise member.malformed()
    member.check_at_end()
    return tensors


def _link(references: list[Reference], objects: dict[str, Any]) -> None:
    """Point each persistent id that is not a module's class at its tensor or storage."""
    for reference in references:
        if reference.target is None:
            key = _key(reference.fields) if isinstance(reference.fields, int) else reference.fields
            if not isinstance(key, str) or key not in objects:
                raise FormatError("the pickle refers to a tensor that the tar archive lacks")
            reference.target = objects[key]


def _unused_storages(extents: dict[str, Extent], references: list[Reference]) -> int:
    targets = [reference.target for reference in references]
    storages = [target.arguments[0] if isinstance(target, Call) else target for target in targets]
    return len(extents.keys() - {s.fields[2] for s in storages if isinstance(s, Reference)})
