"""Laying out an ONNX model that has initializers and no nodes.

The tensors' data goes into one external file next to the model. Tied tensors are stored once.
"""

from aiotensor.format.encoding import (
    BytesEncoder,
    OutputFiles,
    SequentialEncoder,
    WriteSettings,
    flat_entries,
    generated_name,
    unsupported_dtype_error,
)
from aiotensor.format.manifest import Notes, TensorEntry, Tree, metadata_with_notes
from aiotensor.format.onnx import wire
from aiotensor.format.onnx.wire import Graph, Model, Tensor, encode_field

_TYPES = {dtype: number for number, dtype in wire.DTYPES.items()}
# Packed types above 26 are read, but not written.
_PACKED_TYPES = {label: number for number, (label, _) in wire.PACKED_TYPES.items() if number <= 26}
# The (IR version, opset version) that each of the newer data types requires.
_VERSIONS = {23: (11, 23), 24: (12, 24), 25: (13, 25), 26: (13, 25)}
_OLDEST_VERSIONS = (10, 21)
# A tensor of at least this size is aligned to a page, and a smaller one to 64 bytes.
_PAGE_ALIGN_MIN_NBYTES = 256 << 10


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    entries = flat_entries(structure, "ONNX")
    location, data_file = generated_name(settings, ".onnx", "weights.data"), SequentialEncoder()
    offsets: dict[TensorEntry, int] = {}
    graph, versions = [encode_field(Graph.NAME, "weights")], _OLDEST_VERSIONS
    for name, entry in entries.items():
        data_type, dims = _type_and_dims(name, entry)
        versions = max(versions, _VERSIONS.get(data_type, versions))
        fields = [encode_field(Tensor.DIMS, length) for length in dims]
        fields += [encode_field(Tensor.DATA_TYPE, data_type), encode_field(Tensor.NAME, name)]
        if not entry.nbytes:
            fields.append(encode_field(Tensor.RAW, b""))
        else:
            if entry not in offsets:
                data_file.align(4096 if entry.nbytes >= _PAGE_ALIGN_MIN_NBYTES else 64)
                offsets[entry] = data_file.add_tensor(entry)
            external = {"location": location, "offset": offsets[entry], "length": entry.nbytes}
            fields += [
                _encode_pair(Tensor.EXTERNAL, key, str(value)) for key, value in external.items()
            ]
            fields.append(encode_field(Tensor.LOCATION, 1))
        graph.append(encode_field(Graph.INITIALIZER, b"".join(fields)))
    # ONNX has no field for Burn's parameter ids, so they go into the metadata.
    notes_with_ids = {
        name: entry.notes
        for name, entry in entries.items()
        if entry.notes and entry.notes.param_id is not None
    }
    model = [
        encode_field(Model.IR_VERSION, versions[0]),
        encode_field(Model.PRODUCER, "aiotensor"),
        encode_field(Model.GRAPH, b"".join(graph)),
        encode_field(Model.OPSET, encode_field(1, "") + encode_field(2, versions[1])),
    ]
    metadata = metadata_with_notes(settings.metadata, notes_with_ids)
    model += [_encode_pair(Model.METADATA, key, value) for key, value in metadata.items()]
    model_file = BytesEncoder(b"".join(model))
    return OutputFiles(lambda: model_file, {location: data_file} if offsets else {})


def _type_and_dims(name: str, entry: TensorEntry) -> tuple[int, tuple[int, ...]]:
    """Return the ONNX data type and dimensions of a tensor, or raise if ONNX cannot hold it."""
    if not name:
        raise ValueError("ONNX needs a name for every tensor; save a dict")
    notes = entry.notes or Notes()
    if notes.raw_dtype in _PACKED_TYPES and notes.raw_shape is not None:
        return _PACKED_TYPES[notes.raw_dtype], notes.raw_shape
    if notes.raw_dtype or entry.dtype not in _TYPES:
        raise unsupported_dtype_error(name, entry, "ONNX")
    return _TYPES[entry.dtype], entry.shape


def _encode_pair(number: int, key: str, value: str) -> bytes:
    """Encode a `StringStringEntryProto` as field `number`."""
    return encode_field(number, encode_field(1, key) + encode_field(2, value))
