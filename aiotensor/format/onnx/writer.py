"""A model that has only initializers, with their data in one file beside it."""

from aiotensor.format import notes
from aiotensor.format.encoding import (
    Document,
    OutputFiles,
    SequentialEncoder,
    WriteSettings,
    flat_entries,
    generated_name,
    unsupported,
)
from aiotensor.format.manifest import Notes, TensorEntry, Tree
from aiotensor.format.onnx import wire
from aiotensor.format.onnx.wire import Graph, Model, Tensor, encoded

_TYPES = {dtype: number for number, dtype in wire.DTYPES.items()}
_PACKED_TYPES = {label: number for number, (label, _) in wire.PACKED_TYPES.items() if number <= 26}
_VERSIONS = {23: (11, 23), 24: (12, 24), 25: (13, 25), 26: (13, 25)}  # of the IR and the opset
_OLDEST_VERSIONS = (10, 21)
_PAGE_ALIGNED_FROM = 256 << 10


def output(structure: Tree, settings: WriteSettings) -> OutputFiles:
    entries = flat_entries(structure, "ONNX")
    location, data = generated_name(settings, ".onnx", "weights.data"), SequentialEncoder()
    offsets: dict[TensorEntry, int] = {}
    graph, versions = [encoded(Graph.NAME, "weights")], _OLDEST_VERSIONS
    for name, entry in entries.items():
        data_type, dims = _type_and_dims(name, entry)
        versions = max(versions, _VERSIONS.get(data_type, versions))
        fields = [encoded(Tensor.DIMS, length) for length in dims]
        fields += [encoded(Tensor.DATA_TYPE, data_type), encoded(Tensor.NAME, name)]
        if not entry.nbytes:
            fields.append(encoded(Tensor.RAW, b""))
        else:
            if entry not in offsets:
                data.align(4096 if entry.nbytes >= _PAGE_ALIGNED_FROM else 64)
                offsets[entry] = data.add_tensor(entry)
            where = {"location": location, "offset": offsets[entry], "length": entry.nbytes}
            fields += [_pair(Tensor.EXTERNAL, key, str(value)) for key, value in where.items()]
            fields.append(encoded(Tensor.LOCATION, 1))
        graph.append(encoded(Graph.INITIALIZER, b"".join(fields)))
    ids = {n: e.notes for n, e in entries.items() if e.notes and e.notes.param_id is not None}
    model = [
        encoded(Model.IR_VERSION, versions[0]),
        encoded(Model.PRODUCER, "aiotensor"),
        encoded(Model.GRAPH, b"".join(graph)),
        encoded(Model.OPSET, encoded(1, "") + encoded(2, versions[1])),
        *(
            _pair(Model.METADATA, *item)
            for item in notes.into_metadata(settings.metadata, ids).items()
        ),
    ]
    document = Document(b"".join(model))
    return OutputFiles(lambda: document, {location: data} if offsets else {})


def _type_and_dims(name: str, entry: TensorEntry) -> tuple[int, tuple[int, ...]]:
    if not name:
        raise ValueError("ONNX needs a name for every tensor; save a dict")
    known = entry.notes or Notes()
    if known.raw_dtype in _PACKED_TYPES and known.raw_shape is not None:
        return _PACKED_TYPES[known.raw_dtype], known.raw_shape
    if known.raw_dtype or entry.dtype not in _TYPES:
        raise unsupported(name, entry, "ONNX")
    return _TYPES[entry.dtype], entry.shape


def _pair(number: int, key: str, value: str) -> bytes:
    return encoded(number, encoded(1, key) + encoded(2, value))
