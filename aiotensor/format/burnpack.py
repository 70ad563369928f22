"""Reading and writing Burnpack (`.bpk`), the format of the Burn framework.

A file has a 10-byte prologue, a CBOR index, and then the tensors, each aligned to 256 bytes.
"""

import io
import struct
from typing import Annotated, Any, NoReturn

import cbor2
import msgspec

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, tree
from aiotensor.format.encoding import (
    OutputFiles,
    SequentialEncoder,
    WriteSettings,
    check_storable,
    flat_entries,
    unsupported_dtype_error,
)
from aiotensor.format.manifest import (
    Decoder,
    Extent,
    Manifest,
    Notes,
    Skipped,
    TensorEntry,
    Tree,
    tensor_nbytes,
)
from aiotensor.format.parsing import ObjectInfo, Parser, Span
from aiotensor.format.trailing import trailing_bytes, trailing_bytes_error

_MAGIC = b"NRUB"
_PROLOGUE = struct.Struct("<4sHI")  # magic, version, index size
_ALIGNMENT = 256
_MAX_INDEX_NBYTES = 100 << 20
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
}
_LABELS: dict[str, Any] = {dtype: label for label, dtype in _DTYPES.items()}
_LABELS["bool"] = {"Bool": "Native"}  # the spelling of Burn 0.21 and later
_READ_ONLY_DTYPES = {"Flex32": "float32", "Bool": "bool"}
# cbor2 decodes these tags itself without calling `tag_hook`, so each is refused separately.
_TAGS_THAT_CBOR2_DECODES = (*range(262), 1004, 43000, 55799)

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Record(msgspec.Struct, omit_defaults=True, gc=False):
    """A tensor in the index. Its offsets count from the start of the data."""

    dtype: str | dict[str, Any]
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]
    param_id: _Count | None = None


class _Index(msgspec.Struct, omit_defaults=True):
    """The CBOR index. Each scalar is a map with one item, from its kind to its value."""

    tensors: dict[str, _Record]
    metadata: dict[str, str] = {}
    scalars: dict[str, dict[str, bool | int | float]] = {}


def looks_like(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def parse(stored: ObjectInfo) -> Parser:
    _, version, index_nbytes = _PROLOGUE.unpack((yield Span(0, _PROLOGUE.size)))
    if version != 1:
        raise FormatError(f"Burnpack version {version} is unknown; this release reads 1")
    limits.check("the index size", index_nbytes, _MAX_INDEX_NBYTES)
    index_end = _PROLOGUE.size + index_nbytes
    padded_end = max(index_end, min(index_end + -index_end % _ALIGNMENT, stored.size))
    padded_index = yield Span(_PROLOGUE.size, padded_end - _PROLOGUE.size)
    index = _decode_index(padded_index[:index_nbytes])
    records = sorted(index.tensors.items(), key=lambda item: item[1].data_offsets)
    data_nbytes = max((record.data_offsets[1] for _, record in records), default=0)
    start = index_end
    # Burn 0.19 writes the same format version without alignment. Only the size tells them apart.
    if start + data_nbytes != stored.size:
        start += -start % _ALIGNMENT
        is_aligned = not any(padded_index[index_nbytes:]) and not any(
            record.data_offsets[0] % _ALIGNMENT for _, record in records
        )
        if not is_aligned and index_end + data_nbytes < stored.size:
            raise trailing_bytes_error(stored.size, index_end + data_nbytes)
    if data_nbytes and start + data_nbytes > stored.size:
        raise FormatError("the file is cut short")
    # An unaligned file has no gaps between tensors. If there are gaps, the file is an aligned one
    # that was truncated by exactly the length of the padding after its index.
    if start % _ALIGNMENT and _has_gaps(records):
        raise FormatError("the file is cut short")

    structure: dict[str, Any] = {}
    position = unlisted_nbytes = 0
    for name, record in records:
        begin, end = record.data_offsets
        if end < begin or (begin < position and begin < end):
            raise FormatError(f"tensor {name!r} overlaps another")
        if begin - position >= _ALIGNMENT:
            unlisted_nbytes += begin - position
        position = max(position, end)
        structure[name] = _tensor_entry(
            name, record, Extent(stored.name, start + begin, end - begin)
        )
    for name, tagged in index.scalars.items():
        if len(tagged) != 1 or name in structure:
            raise FormatError(f"the scalar {name!r} is malformed, or has the name of a tensor")
        [structure[name]] = tagged.values()
    skipped = []
    if unlisted_nbytes:
        what = f"{unlisted_nbytes:,} bytes between the file's tensors"
        skipped.append(Skipped(what, "its index may have lost a tensor, so get a new copy"))
    if start + data_nbytes < stored.size:
        skipped.append(trailing_bytes(stored.size, start + data_nbytes))
    return Manifest(
        "burnpack", structure, index.metadata, unverifiable="it has no checksums", skipped=skipped
    )


def _has_gaps(records: list[tuple[str, _Record]]) -> bool:
    """Return True if the tensors leave unused bytes between them."""
    spans = [record.data_offsets for _, record in records]
    return sum(end - begin for begin, end in spans) < max((end for _, end in spans), default=0)


def _refuse_tag(*_: object) -> NoReturn:
    raise FormatError("the index has a CBOR tag, which Burn never writes")


def _keep_map(*arguments: object) -> dict[Any, Any]:
    """Return a decoded map unchanged.

    The hook is Python code, so it lets the event loop take the GIL during a long index.
    """
    return next(argument for argument in arguments if isinstance(argument, dict))


def _decode_index(packed: bytes) -> _Index:
    stream = io.BytesIO(packed)
    try:
        decoded = cbor2.load(
            stream,
            tag_hook=_refuse_tag,
            semantic_decoders=dict.fromkeys(_TAGS_THAT_CBOR2_DECODES, _refuse_tag),
            object_hook=_keep_map,
            max_depth=limits.NESTING,
            allow_duplicate_keys=False,
        )
        index = msgspec.convert(decoded, _Index)
    except (cbor2.CBORError, msgspec.ValidationError) as error:
        raise FormatError(f"the index is malformed: {str(error)[:200]!r}") from None
    if any(stream.read()):
        raise FormatError("the index is malformed: more data follows its end")
    limits.check("the tensor count", len(index.tensors), limits.TENSORS)
    return index


def _tensor_entry(name: str, record: _Record, extent: Extent) -> TensorEntry:
    label, shape = record.dtype, record.shape
    if isinstance(label, dict) and "QFloat" in label:
        # Burn's quantization scheme changes between releases, so the bytes are left as they are.
        tensor_nbytes("uint8", shape)  # validates the shape
        raw = Notes("QFloat", shape, record.param_id)
        return TensorEntry("uint8", (extent.nbytes,), extent.nbytes, extent, notes=raw)
    is_wide = label == {"Bool": "U32"}
    if is_wide or label in ({"Bool": "Native"}, {"Bool": "U8"}):
        label = "Bool"
    dtype = (_DTYPES | _READ_ONLY_DTYPES).get(label) if isinstance(label, str) else None
    if dtype is None:
        raise FormatError(f"tensor {name!r} has the unknown dtype {str(label)[:80]!r}")
    nbytes = tensor_nbytes(dtype, shape)
    if extent.nbytes != nbytes * (4 if is_wide else 1):
        raise FormatError(
            f"tensor {name!r} has {extent.nbytes:,} bytes, which does not fit its shape"
        )
    if is_wide:
        extent = msgspec.structs.replace(extent, decoder=Decoder(_narrow_bools, nbytes))
    notes = None if record.param_id is None else Notes(param_id=record.param_id)
    return TensorEntry(dtype, shape, nbytes, extent, notes=notes)


def _narrow_bools(data: memoryview) -> Any:
    """Convert bools that are stored as 32-bit integers to one byte each."""
    import numpy  # a slow import, which listing a file's tensors should not wait for

    return (numpy.frombuffer(data, "u4") != 0).view("u1")


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    """Lay out a Burnpack file. Bools, integers and floats in the tree become Burn's scalars."""
    check_storable(structure)
    scalars: dict[str, dict[str, bool | int | float]] = {}
    non_scalars = {}
    for name, leaf in tree.leaves(structure):
        if kind := _scalar_kind(leaf):
            scalars[name] = {kind: leaf}
        else:
            non_scalars[name] = leaf
    entries = flat_entries(non_scalars, "Burnpack")
    if len(entries.keys() | scalars.keys()) < sum(1 for _ in tree.leaves(structure)):
        raise ValueError("two values have one flat name, and Burnpack has only flat names")
    records, end = {}, 0
    for name, entry in entries.items():
        if entry.dtype not in _LABELS or (entry.notes and entry.notes.raw_dtype):
            raise unsupported_dtype_error(name, entry, "Burnpack")
        limits.check("for Burn, a tensor's size in bytes", entry.nbytes, 10 << 30)
        begin = end + -end % _ALIGNMENT
        end = begin + entry.nbytes
        param_id = entry.notes.param_id if entry.notes else None
        records[name] = _Record(_LABELS[entry.dtype], entry.shape, (begin, end), param_id)
    index = _Index(
        _sorted_by_key(records), _sorted_by_key(settings.metadata), _sorted_by_key(scalars)
    )
    packed = cbor2.dumps(msgspec.to_builtins(index))
    limits.check("the index size", len(packed), _MAX_INDEX_NBYTES)
    limits.check("for Burn, the tensor count", len(records), 100_000)
    limits.check("for Burn, the size of the data", end, 100 << 30)
    encoder = SequentialEncoder()
    encoder.add_bytes(_PROLOGUE.pack(_MAGIC, 1, len(packed)) + packed)
    encoder.align(_ALIGNMENT)
    for entry in entries.values():
        encoder.align(_ALIGNMENT)
        encoder.add_tensor(entry)
    return OutputFiles.single(encoder)


def _scalar_kind(value: object) -> str | None:
    """Return Burn's name for the type of a scalar, or None if Burn cannot store it as one."""
    if isinstance(value, bool | float):
        return "Bool" if isinstance(value, bool) else "Float"
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return "Int" if value < 0 else "UInt"
    return None


def _sorted_by_key(members: Any) -> dict[str, Any]:
    """Return a dict whose keys are in the order of their UTF-8 bytes."""
    return dict(sorted(members.items(), key=lambda item: item[0].encode()))
