"""Naming the tensors of an ONNX model, and choosing which of them are its weights.

Most models keep their weights as initializers of the main graph. Their other tensors are operands,
such as shapes and masks, which no module expects in a state dict. These load only under a root of
their own. But some exporters write no initializers, and then every tensor loads.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from aiotensor.core.errors import FormatError
from aiotensor.core.warnings import list_names
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor
from aiotensor.format.manifest import Manifest, Skipped, TensorEntry, move_notes_to_entries
from aiotensor.format.onnx.graph import MAX_OPERAND_NBYTES, FoundTensor, ModelWalker
from aiotensor.format.onnx.tensors import tensor_entry
from aiotensor.format.parsing import DataFiles, ObjectInfo, Parser

_ALL_TENSORS_ROOT = "onnx:all"
_ADVICE = "the onnx package can read them"


def looks_like(head: bytes) -> bool:
    """Return True if `head` starts with the IR version, followed by another field of a model.

    ONNX has no magic number, but writers start a file this way in practice.
    """
    second_field_tags = b"\x12\x1a\x22\x28\x32\x3a\x42\x72"
    return len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 0x80 and head[2] in second_field_tags


def parse(stored: ObjectInfo) -> Parser:
    model = ModelWalker(Cursor(stored))
    yield from model.walk()
    files = [
        found.proto.external.get("location", "")
        for found in model.tensors
        if found.proto.is_external and not found.unreadable
    ]
    sizes = (yield DataFiles(files)) if files else {}
    entries: dict[str, TensorEntry] = {}
    unreadable: dict[str, list[FoundTensor]] = {}
    _assign_names(model.tensors)
    for found in model.tensors:
        if not found.unreadable:
            try:
                entries[found.proto.name] = tensor_entry(found.proto, stored.name, sizes)
                continue
            except FormatError:
                if _may_be_a_weight(found):
                    raise
        unreadable.setdefault(found.unreadable or "the malformed constants", []).append(found)
    move_notes_to_entries(model.metadata, entries)

    omitted, skipped = [], []
    for what, group in unreadable.items():
        names = [found.proto.name for found in group]
        if any(map(_may_be_a_weight, group)):
            omitted.append(f"{what} {list_names(names)}")
        else:
            skipped.append(Skipped(what, _ADVICE, names))
    if model.unknown_nbytes:
        what = f"{model.unknown_nbytes:,} bytes in fields that this release does not know"
        skipped.append(Skipped(what, "the file is damaged, or is from a newer ONNX"))
    weights = _weights(model.tensors, entries)
    if operands := [name for name in entries if name not in weights]:
        advice = f"root={_ALL_TENSORS_ROOT!r} includes them"
        is_large = any(entries[name].nbytes > MAX_OPERAND_NBYTES for name in operands)
        skipped.append(Skipped("the graph's constants", advice, operands, is_large))
    return Manifest(
        "onnx",
        weights,
        model.metadata,
        unverifiable="it has no checksums",
        omitted=omitted,
        skipped=skipped,
        extra_roots={_ALL_TENSORS_ROOT: entries},
    )


def _may_be_a_weight(found: FoundTensor) -> bool:
    return found.is_initializer or found.message_nbytes > MAX_OPERAND_NBYTES


def _weights(
    tensors: Sequence[FoundTensor], entries: dict[str, TensorEntry]
) -> dict[str, TensorEntry]:
    """Return the main graph's initializers, or everything if it has none."""
    names = {found.proto.name for found in tensors if found.is_initializer} & entries.keys()
    return {name: entry for name, entry in entries.items() if name in names} or entries


def _assign_names(tensors: Sequence[FoundTensor]) -> None:
    """Give each tensor's `proto` a name of its own.

    A name is unique only within its graph, so a name that several tensors have gets the path to its
    subgraph or function as a prefix. Whatever still collides is numbered.
    """
    name_chars = sum(len(part) + 1 for found in tensors for part in _path(found))
    limits.check("the length of all names together", name_chars, limits.NAME_CHARS)
    local_names = [".".join(filter(None, found.name_parts)) for found in tensors]
    uses = Counter(local_names)
    taken: set[str] = set()
    copies: Counter[str] = Counter()
    # The main graph's initializers come first, so that they always keep their names.
    pairs = sorted(zip(tensors, local_names, strict=True), key=lambda p: not p[0].is_initializer)
    for found, local_name in pairs:
        name = stem = local_name if uses[local_name] == 1 else ".".join(filter(None, _path(found)))
        if found.is_initializer and name in taken:
            raise FormatError(f"two initializers are named {name!r}")
        while name in taken:
            copies[stem] += 1
            name = f"{stem}#{copies[stem] + 1}"
        taken.add(name)
        found.proto.name = name


def _path(found: FoundTensor) -> Iterator[str]:
    for part in (*found.scope, found.name_parts):
        yield from part
