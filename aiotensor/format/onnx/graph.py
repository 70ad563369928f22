"""The walk that finds every tensor of an ONNX model, and skips their data by its length.

Tensors are in initializers and in the attributes of nodes. An attribute can also hold a subgraph,
and a model's functions and training information have nodes and graphs of their own.

The walk only moves forward, but the fields that name a tensor may come after it. So a name is a
list of parts, which the walk fills in as it reaches the end of each enclosing message.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from aiotensor.core.errors import FormatError
from aiotensor.format import limits
from aiotensor.format.cursor import Cursor
from aiotensor.format.onnx import wire
from aiotensor.format.onnx.tensors import TensorProto, read_tensor
from aiotensor.format.onnx.wire import (
    SIZED,
    Attribute,
    Field,
    Function,
    Graph,
    Model,
    Node,
    next_field,
)
from aiotensor.format.parsing import ParseSteps

MAX_OPERAND_NBYTES = 16 << 10
"""A tensor or a string in a node is taken to be a weight if it is larger than this."""

# The fields that are known to hold no tensor, among those that have a length.
_OTHER_MODEL_FIELDS = {2, 3, 4, 6, 8, 26}
_OTHER_GRAPH_FIELDS = {2, 10, 11, 12, 13, 14, 16}
_OTHER_FUNCTION_FIELDS = {4, 5, 6, 8, 9, 10, 12, 13, 14}
_OTHER_NODE_FIELDS = {1, 6, 8, 9, 10}
_OTHER_ATTRIBUTE_FIELDS = {13, 14, 15, 21}
# The fields of a standard operator, which has no domain, and of an attribute with plain values.
_PLAIN_NODE_FIELDS = _OTHER_NODE_FIELDS | {Node.OUTPUT, Node.NAME, Node.OP_TYPE}
_SETTING_FIELDS = _OTHER_ATTRIBUTE_FIELDS | {1, 2, 3, 4, 7, 8, 9, Attribute.TYPE}
_TRAINING_GRAPHS = {1: "initialization", 2: "algorithm"}
_TRAINING_BINDINGS = {3, 4}

_NUMBER_FIELDS: dict[int, int] = {
    Attribute.FLOAT: wire.FLOAT,
    Attribute.FLOATS: wire.FLOAT,
    Attribute.INT: wire.INT64,
    Attribute.INTS: wire.INT64,
}
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))
_STRINGS, _SPARSE = "the strings", "the sparse tensors"

NameParts: TypeAlias = list[str]
"""The parts of a name, to be joined with dots. Empty parts are left out."""
Scope: TypeAlias = tuple[NameParts, ...]
"""The names of the functions and subgraphs around a tensor. It is empty in the main graph."""


@dataclass
class FoundTensor:
    """A tensor, and where in the model it is."""

    proto: TensorProto
    scope: Scope
    name_parts: NameParts
    message_nbytes: int
    """The size that the tensor takes in the model file."""
    unreadable: str | None = None
    """If the tensor is of a kind that cannot be loaded, the name of that kind."""
    is_initializer: bool = False
    """True for an initializer of the main graph."""


@dataclass
class _Attribute:
    """What one attribute holds, until its node has been read."""

    name: str = ""
    names: list[NameParts] = field(default_factory=list)
    """The names of its tensors and subgraphs, as [owner, attribute, position in a list]."""
    values: dict[int, TensorProto] = field(default_factory=dict)
    """Its numbers or strings by field, which are a tensor in some nodes and settings in others."""
    value_field: int = 0
    """The field that the attribute's type selects. Some writers put a zero in the others too."""


class ModelWalker:
    """Walks one model, and collects what it finds in its attributes."""

    def __init__(self, cursor: Cursor) -> None:
        self.tensors: list[FoundTensor] = []
        self.metadata: dict[str, str] = {}
        self.unknown_nbytes = 0
        """The size of the unknown fields, in the places where they could have held a tensor."""
        self._cursor = cursor

    def walk(self) -> ParseSteps[None]:
        found, has_graph = None, False
        while found := (yield from next_field(self._cursor, found, self._cursor.size)):
            match found.number, found.wire_type:
                case Model.GRAPH, wire.SIZED:
                    has_graph = True
                    yield from self._graph(found.end, ())
                case Model.METADATA, wire.SIZED:
                    key, value = yield from wire.read_pair(self._cursor, found.end)
                    self.metadata[key] = value
                case Model.FUNCTION, wire.SIZED:
                    yield from self._function(found.end)
                case Model.TRAINING_INFO, wire.SIZED:
                    yield from self._training_info(found.end)
                case _:
                    self._skip(found, _OTHER_MODEL_FIELDS)
        if not has_graph:
            raise FormatError("the file is cut short, or is not ONNX: it has no graph")

    def _skip(self, found: Field, known_numbers: set[int]) -> None:
        if found.wire_type == SIZED and found.number not in known_numbers:
            self.unknown_nbytes += found.end - found.start

    def _add(self, tensor: FoundTensor) -> FoundTensor:
        if tensor.proto.data_type == wire.STRING and not tensor.unreadable:
            tensor.unreadable = _STRINGS
        self.tensors.append(tensor)
        limits.check("the tensor count", len(self.tensors), limits.TENSORS)
        return tensor

    def _label(self, found: Field) -> ParseSteps[str]:
        """Read a text that may become part of a name. Bad UTF-8 must not block the weights."""
        return (yield from self._cursor.read(found.value)).decode(errors="backslashreplace")

    def _tensor(
        self, message: Field, scope: Scope, name: NameParts, *, is_sparse: bool
    ) -> ParseSteps[FoundTensor]:
        if not is_sparse:
            proto = yield from read_tensor(self._cursor, message.end)
            return self._add(FoundTensor(proto, scope, name, message.value))
        proto, found = TensorProto(), None
        while found := (yield from next_field(self._cursor, found, message.end)):
            if found[:2] == (1, SIZED):  # the values, which have the name
                proto = yield from read_tensor(self._cursor, found.end)
        return self._add(FoundTensor(proto, scope, name, message.value, _SPARSE))

    def _graph(self, end: int, scope: Scope) -> ParseSteps[None]:
        limits.check("the nesting depth", len(scope), limits.NESTING)
        found = None
        while found := (yield from next_field(self._cursor, found, end)):
            match found.number, found.wire_type:
                case Graph.NODE, wire.SIZED:
                    yield from self._node(found.end, scope)
                case Graph.INITIALIZER | Graph.SPARSE_INITIALIZER, wire.SIZED:
                    is_sparse = found.number == Graph.SPARSE_INITIALIZER
                    tensor = yield from self._tensor(found, scope, [], is_sparse=is_sparse)
                    tensor.name_parts, tensor.is_initializer = [tensor.proto.name], not scope
                case _:
                    self._skip(found, _OTHER_GRAPH_FIELDS)

    def _training_info(self, end: int) -> ParseSteps[None]:
        found = None
        while found := (yield from next_field(self._cursor, found, end)):
            if found.wire_type == SIZED and found.number in _TRAINING_GRAPHS:
                scope = (["training_info", _TRAINING_GRAPHS[found.number]],)
                yield from self._graph(found.end, scope)
            else:
                self._skip(found, _TRAINING_BINDINGS)

    def _function(self, end: int) -> ParseSteps[None]:
        found, name, defaults = None, [""], []
        while found := (yield from next_field(self._cursor, found, end)):
            match found.number, found.wire_type:
                case Function.NAME, wire.SIZED:
                    name[0] = yield from self._label(found)
                case Function.NODE, wire.SIZED:
                    yield from self._node(found.end, (name,))
                case Function.ATTRIBUTE, wire.SIZED:
                    defaults.append((yield from self._attribute(found.end, ())))
                case _:
                    self._skip(found, _OTHER_FUNCTION_FIELDS)
        for attribute in defaults:
            self._finish(attribute, (), name[0], is_constant=False, is_standard=False)

    def _node(self, end: int, scope: Scope) -> ParseSteps[None]:
        start = self._cursor.position
        if end - start <= MAX_OPERAND_NBYTES:
            if _has_only_settings((yield from self._cursor.read(end - start))):
                return
            self._cursor.position = start
        found, attributes = None, []
        texts: dict[int, str] = {}
        while found := (yield from next_field(self._cursor, found, end)):
            match found.number, found.wire_type:
                case Node.OUTPUT | Node.NAME | Node.OP_TYPE | Node.DOMAIN, wire.SIZED:
                    if not texts.get(found.number):
                        texts[found.number] = yield from self._label(found)
                case Node.ATTRIBUTE, wire.SIZED:
                    attributes.append((yield from self._attribute(found.end, scope)))
                case _:
                    self._skip(found, _OTHER_NODE_FIELDS)
        owner = texts.get(Node.OUTPUT) or texts.get(Node.NAME) or texts.get(Node.OP_TYPE, "")
        domain = texts.get(Node.DOMAIN, "")
        for attribute in attributes:
            self._finish(
                attribute,
                scope,
                owner,
                is_constant=texts.get(Node.OP_TYPE) == "Constant",
                is_standard=domain in ("", "ai.onnx"),
                is_ml=domain == "ai.onnx.ml",
            )

    def _attribute(self, end: int, scope: Scope) -> ParseSteps[_Attribute]:
        found, attribute = None, _Attribute()
        while found := (yield from next_field(self._cursor, found, end)):
            match found.number, found.wire_type:
                case Attribute.NAME, wire.SIZED:
                    attribute.name = yield from self._label(found)
                case Attribute.TYPE, wire.VARINT:
                    attribute.value_field = found.value + 1  # true of the types in `values`
                case Attribute.FLOAT | Attribute.FLOATS | Attribute.INT | Attribute.INTS, _:
                    yield from self._values(attribute, found)
                case Attribute.STRING | Attribute.STRINGS, wire.SIZED:
                    yield from self._values(attribute, found)
                case Attribute.TENSOR | Attribute.TENSORS, wire.SIZED:
                    name = _new_name(attribute, found)
                    yield from self._tensor(found, scope, name, is_sparse=False)
                case Attribute.SPARSE_TENSOR | Attribute.SPARSE_TENSORS, wire.SIZED:
                    name = _new_name(attribute, found)
                    yield from self._tensor(found, scope, name, is_sparse=True)
                case Attribute.GRAPH | Attribute.GRAPHS, wire.SIZED:
                    yield from self._graph(found.end, (*scope, _new_name(attribute, found)))
                case _:
                    self._skip(found, _OTHER_ATTRIBUTE_FIELDS)
        return attribute

    def _values(self, attribute: _Attribute, found: Field) -> ParseSteps[None]:
        """Note a field that has a string, a number, or a packed run of numbers."""
        data_type = _NUMBER_FIELDS.get(found.number, wire.STRING)
        values = attribute.values.setdefault(
            found.number, TensorProto(data_type=data_type, dims=[0], typed_number=found.number)
        )
        values.add_typed_field(found)
        if found.wire_type != SIZED or data_type == wire.STRING:
            values.dims[0] += 1
        elif data_type == wire.FLOAT:
            values.dims[0] += found.value // 4
        else:
            varints = yield from self._cursor.read(found.value)
            values.dims[0] += len(varints.translate(None, _CONTINUATION_BYTES))

    def _finish(
        self,
        attribute: _Attribute,
        scope: Scope,
        owner: str,
        *,
        is_constant: bool,
        is_standard: bool,
        is_ml: bool = False,
    ) -> None:
        """Name what the attribute holds, and add its values if they are a tensor."""
        # A constant has the name by which other nodes refer to it.
        name = [owner, "" if is_constant else attribute.name]
        for parts in attribute.names:
            parts[:2] = name
        values = attribute.values.get(attribute.value_field or max(attribute.values, default=0))
        if not values or not values.typed:
            return
        is_list = values.typed_number in (Attribute.FLOATS, Attribute.INTS, Attribute.STRINGS)
        # The operators for classical machine learning keep whole models in lists. Other lists of
        # integers are settings, such as strides. A long string may be a compiled model.
        if (
            is_constant
            or (is_list and is_ml)
            or (values.typed_number == Attribute.FLOATS and not is_standard)
            or len(values.typed) > MAX_OPERAND_NBYTES
        ):
            values.dims = values.dims if is_list else []
            self._add(FoundTensor(values, scope, name, len(values.typed)))


def _has_only_settings(node: bytes) -> bool:
    """Return True if a small node is sure to hold no tensor, and False if it has to be walked.

    Almost all nodes hold none, and this test is several times faster than the walk.
    """
    fields = wire.split_fields(node)
    for number, payload in fields or ():
        if number == Node.ATTRIBUTE:
            members = wire.split_fields(payload)
            if members is None or not all(number in _SETTING_FIELDS for number, _ in members):
                return False
        elif number not in _PLAIN_NODE_FIELDS or payload == b"Constant":
            return False
    return fields is not None


def _new_name(attribute: _Attribute, found: Field) -> NameParts:
    """Return the name, still without its owner, of the attribute's next tensor or subgraph."""
    is_list = found.number in (Attribute.TENSORS, Attribute.GRAPHS, Attribute.SPARSE_TENSORS)
    attribute.names.append(["", "", str(len(attribute.names)) if is_list else ""])
    return attribute.names[-1]
