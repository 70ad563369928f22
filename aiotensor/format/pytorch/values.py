"""Converting the description of a pickle into a tree.

Tensors, containers and plain data become nodes of their own kinds. Every other object becomes an
`Opaque` node, which keeps what the pickle shows of it, and so the names of the tensors inside.

A tensor that is described wrongly is an error. Any other value that is described wrongly only
becomes opaque, because it should not keep the weights from loading.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, plain_values, tree
from aiotensor.format.composite import Composite, Opaque, check_keys, holds_tensors
from aiotensor.format.manifest import Extent, Skipped, Tree
from aiotensor.format.pytorch import numpy_values, standard_values, unreached
from aiotensor.format.pytorch.pickles import Call, Global, Python2String, Reference
from aiotensor.format.pytorch.tensors import Storage, TensorReader

_DICTS: dict[str, type[dict[Any, Any]]] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": dict,
    "collections.Counter": Counter,
}
_SIMPLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# The conversion assumes well-formed arguments, and these errors say that they were not.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_OBJECT_COST = 10  # about how many simple values take as long to convert as one object


class TreeBuilder:
    """Builds the tree of one file. Equal views of a storage become one entry, so they are tied.

    Args:
        extent_of: Returns the extent of a storage, given the dtype that it is read as.
        steps: The number of opcodes in the pickle, which bounds the size of the tree.
    """

    def __init__(self, extent_of: Callable[[Storage, str], Extent], steps: int) -> None:
        self._tensors = TensorReader(extent_of)
        # A pickle can refer to the same list many times at every level, so a small pickle can
        # describe an exponentially large tree.
        self._max_nodes = 4 * steps + 100_000
        self.node_count = 0
        # Ordinary objects can refer to each other as densely as that. So the repeats of objects
        # have an allowance of their own, and lose their contents when it is spent.
        self.repeated_node_count = 0
        self._is_in_repeat = False
        self._is_in_object = False
        self._seen_objects: set[Call] = set()
        self._open: set[int] = set()
        """The ids of the nodes around the one that is being converted."""
        self._root: Any = None
        self._bytes: dict[int, tuple[object, bytes]] = {}
        """By its id, each text or buffer that has been used as bytes, and those bytes."""

    def build(self, root: Any) -> Tree:
        """Return the tree for the value that `PickleMachine.run` returned."""
        self._root = root
        structure = self._convert(root, 0)
        tree.check_names(structure)
        return structure

    def skipped(self, structure: Tree, references: Sequence[Reference]) -> list[Skipped]:
        """Describe the tensors of the pickle that are not in the tree that `build` returned."""
        missing = self._tensors.unused(structure, references)
        if not missing:
            return []
        advice = (
            "they are attributes that no state dict or container holds; to keep them, load the "
            "file with torch.load and save them in a dict"
        )
        return [Skipped("the tensors", advice, unreached.names_of(missing, self._root))]

    def _count(self, nodes: int) -> None:
        if self._is_in_repeat:
            self.repeated_node_count += nodes
        else:
            self.node_count += nodes
            what = "the number of values, shared ones counted each time,"
            limits.check(what, self.node_count, self._max_nodes)

    def _convert(self, node: Any, depth: int) -> Tree:
        self._count(1)
        if type(node) in _SIMPLE_TYPES:
            if type(node) is int and node.bit_length() > limits.KEY_BITS:
                self._count(node.bit_length() >> 13)  # a set would hash it anew each time
            return node
        if isinstance(node, Python2String):
            return node.text
        if isinstance(node, bytearray):
            return Composite.of("bytearray", {"data": self._bytes_of(node)})
        if isinstance(node, Reference):
            if node.target is not None:
                return self._convert(node.target, depth)
            return self._tensors.whole_storage(node) or Opaque.of("reference", {})
        if isinstance(node, Global):
            if kind := standard_values.CONSTANTS.get(node.name):
                return Composite.of(kind, {"name": node.name.removeprefix("torch.")})
            return Opaque.of(node.name, {})
        if isinstance(node, Call) and (entry := self._tensors.dense(node)):
            return entry
        if self._must_stop_at(node, depth):
            return Opaque.of(_name_of(node), {})
        limits.check("the nesting depth", depth + 1, limits.NESTING)
        self._open.add(id(node))
        try:
            if isinstance(node, Call):
                return self._convert_call(node, depth)
            if isinstance(node, dict):  # never from the pickle, but among the parts of a value
                return {key: self._convert(value, depth + 1) for key, value in node.items()}
            return type(node)([self._convert(item, depth + 1) for item in node])
        finally:
            self._open.discard(id(node))

    def _must_stop_at(self, node: Any, depth: int) -> bool:
        """Return True if `node` is to lose its contents, because they would have no end."""
        if not self._is_in_object:
            # A checkpoint that is its own item is not one odd value, and meets the nesting limit.
            return id(node) in self._open and node is not self._root
        is_spent = self._is_in_repeat and self.repeated_node_count > self._max_nodes
        return id(node) in self._open or depth >= limits.NESTING or is_spent

    def _convert_call(self, call: Call, depth: int) -> Tree:
        name = _name_of(call)
        if call in self._seen_objects:
            return self._convert_object(name, call, depth)
        # Arguments can be shared, and are looked through even if they turn out to be wrong.
        self._count(sum(map(_width, (call.arguments, call.state, *call.arguments[:2]))) >> 3)
        try:
            if name in _DICTS:
                return self._convert_dict(_DICTS[name], call, depth)
            if (value := self._convert_known(name, call, depth)) is not None:
                return value
        except FormatError:
            raise
        except _MALFORMED:
            self._count(_OBJECT_COST)
        return self._convert_object(name, call, depth)

    def _convert_known(self, name: str, call: Call, depth: int) -> Tree:
        """Return the tensor or the plain value that `call` stands for, or None."""
        if (inner := self._tensors.unwrapped(call)) is not None:
            return self._convert(inner, depth + 1)
        match name, call.arguments:
            case "_codecs.encode" | "builtins.bytes", _:
                return self._bytes_of(call)
            case "torch.torch_version.TorchVersion", (str(version),):
                return str(version)
        if composite := self._tensors.composite(call, lambda node: self._convert(node, depth + 2)):
            return composite
        if name in standard_values.NAMESPACES:
            return None
        described = standard_values.describe(name, call) or numpy_values.describe(name, call)
        if not described:
            return None
        kind, parts = described
        if "data" in parts:
            parts["data"] = self._bytes_of(parts["data"])
        # A path and an array of strings each have their own copy of text that may be shared.
        self._count(len(parts.get("text", "")) >> 6)
        if parts.get("dtype") == "T":
            self._count(sum(map(len, parts["items"])) >> 10)
        return Composite.of(kind, self._convert(parts, depth))

    def _bytes_of(self, node: Any) -> bytes:
        """Return the bytes that a node stands for. Python 2 and protocols 0 to 2 store text."""
        match node:
            case Call(Global("_codecs.encode"), (str(text), "latin1" | "latin-1")):
                node = text
            case Call(Global("builtins.bytes"), ()):
                return b""
        if id(node) in self._bytes:  # each use may be copied later, so count the size of a repeat
            self._count(len(node) >> 10)
        elif isinstance(node, str):
            self._bytes[id(node)] = node, node.encode("latin1")
        else:
            self._bytes[id(node)] = node, node if type(node) is bytes else bytes(memoryview(node))
        return self._bytes[id(node)][1]

    def _convert_dict(self, kind: type[dict[Any, Any]], call: Call, depth: int) -> Tree:
        items = call.all_items()
        keys = [self._convert_key(key, depth) for key in items[::2]]
        values = [self._convert(value, depth + 1) for value in items[1::2]]
        if not set(map(type, keys)) <= {str, int} and holds_tensors(keys):
            # A key cannot be a branch of the tree, so the keys get names of their own.
            return Composite.of("mapping", {"keys": keys, "values": values, "empty": kind()})
        check_keys(keys)
        mapping = kind(dict(zip(keys, values, strict=True)))
        if kind is OrderedDict and isinstance(call.state, Call):
            versions = self._convert(self._attributes(call.state).get("_metadata"), depth + 1)
            is_plain = not holds_tensors(versions) and not tree.opaque_objects(versions)
            if isinstance(versions, dict) and is_plain:
                vars(mapping)["_metadata"] = versions
        return mapping

    def _convert_key(self, key: Any, depth: int) -> Any:
        """Convert a dict key, and limit the size of a key that is not a string."""
        converted = self._convert(key, depth + 1)
        if type(converted) is str:
            return converted
        if isinstance(converted, dict | list):  # an instance of a hashable subclass
            return Opaque.of(_name_of(key), {"items": converted})
        if isinstance(converted, Composite) and converted.type == "numpy.scalar":
            # An equal int or str finds the same item, and is a key that a native file can store.
            with suppress(*plain_values.MALFORMED):
                scalar: Any = plain_values.BUILDERS["numpy.scalar"](converted.parts)
                converted = scalar.item() if scalar.dtype.kind in "iuU" else converted
        length = 0
        for _, leaf in tree.leaves(converted):
            length += len(leaf) if isinstance(leaf, str | bytes) else 1
            if isinstance(leaf, int):
                limits.check("an integer key's size in bits", leaf.bit_length(), limits.KEY_BITS)
        self._count(length >> 10)
        if isinstance(converted, tuple):
            limits.check("the length of a tuple that is a key", length, limits.KEY_LENGTH)
        return converted

    def _convert_object(self, name: str, call: Call, depth: int) -> Tree:
        """Convert an instance of a class that can refer to anything, even to what holds it."""
        outer = self._is_in_object, self._is_in_repeat
        self._count(sum(map(_width, (call.state, *call.arguments[:1]))) >> 3)
        module = _module_attributes(call)
        # A module that a checkpoint holds under two names always has its tensors under both.
        if call in self._seen_objects and (self._is_in_object or not module):
            self._is_in_repeat = True
            self._count(_OBJECT_COST)
        self._seen_objects.add(call)
        self._is_in_object = True
        try:
            if self._is_in_repeat and self.repeated_node_count > self._max_nodes:
                return Opaque.of(name, {})
            try:
                if module:
                    return Opaque.of(name, OrderedDict(self._state_dict("", module, depth)))
                if (container := self._convert_subclass(name, call, depth)) is not None:
                    return container
            except FormatError:
                raise
            except _MALFORMED:
                pass
            return Opaque.of(_class_of(name, call), self._convert(_contents(name, call), depth))
        finally:
            self._is_in_object, self._is_in_repeat = outer

    def _convert_subclass(self, name: str, call: Call, depth: int) -> Tree:
        """Return a namespace, or the base container for an instance of a subclass, or None."""
        if name in standard_values.NAMESPACES and (found := standard_values.describe(name, call)):
            return Composite.of(name, self._convert(found[1], depth))
        if call.is_mapping:
            # `OrderedDict` is pickled by calling its class, and `dict` through `__new__`.
            kind = dict if call.is_new or call.arguments else OrderedDict
            return self._convert_dict(kind, Call(None, (), call.state, call.items), depth)
        if call.items:
            return self._convert(call.items, depth)
        if name == "copyreg._reconstructor":  # protocols 0 and 1
            _, base, value = call.arguments
            return None if base.name == "builtins.object" else self._convert(value, depth + 1)
        if name.startswith("torch.return_types."):
            return self._convert(call.arguments[0], depth)
        if call.is_new and call.state is None:
            match call.arguments:
                case (tuple(items),):
                    return self._convert(items, depth)
                case (_, _, *_):  # a named tuple
                    return self._convert(call.arguments, depth)
        return None

    def _attributes(self, mapping: Call) -> dict[str, Any]:
        self._count(len(mapping.all_items()) // 2)
        return mapping.attributes()

    def _state_dict(self, prefix: str, module: Call, depth: int) -> Iterator[tuple[str, Tree]]:
        """Yield the items of the state dict of a module without hooks, given its attributes."""
        attributes = self._attributes(module)
        non_persistent = self._convert(attributes.get("_non_persistent_buffers_set"), depth + 1)
        left_out = set()
        if isinstance(non_persistent, Composite) and non_persistent.type == "set":
            left_out = {name for name in non_persistent.parts["items"] if type(name) is str}
        for group in unreached.MODULE_DICTS:
            for name, value in self._attributes(attributes[group]).items():
                self._count((len(prefix) + len(name)) >> 6)
                if value is None or (group == "_buffers" and name in left_out):
                    continue
                child = _module_attributes(value) if group == "_modules" else None
                if child is None:
                    yield prefix + name, self._convert(value, depth + 1)
                elif not self._must_stop_at(value, depth + 1):
                    self._open.add(id(value))
                    try:
                        yield from self._state_dict(f"{prefix}{name}.", child, depth + 1)
                    finally:
                        self._open.discard(id(value))


def _width(node: Any) -> int:
    """Return the number of items of a container."""
    if isinstance(node, Call):
        return len(node.items)
    return len(node) if isinstance(node, list | tuple) else 0


def _name_of(node: Any) -> str:
    """Return the name of the class or function that creates a node's value."""
    if not isinstance(node, Call):
        return f"builtins.{type(node).__name__}"
    return node.name or "call"


def _class_of(name: str, call: Call) -> str:
    """Return the class of an object, which some functions take as their first argument."""
    match name, call.arguments:
        case "copyreg._reconstructor" | "torch._utils._rebuild_wrapper_subclass", (Global(cls), *_):
            return cls
    return name


def _module_attributes(node: Any) -> Call | None:
    """Return the dict of a module's attributes, or None if `node` is not a module."""
    if not isinstance(node, Call):
        return None
    # A `torch.fx.GraphModule` has its attributes in its first argument.
    for attributes in (node.state, *node.arguments[:1]):
        if isinstance(attributes, Call):
            keys = attributes.items[::2]
            if all(name in keys for name in unreached.MODULE_DICTS):
                return attributes
    return None


def _contents(name: str, call: Call) -> dict[str, Any]:
    """Return what the pickle shows of an object, unconverted, as `Placeholder.contents` has it."""
    contents: dict[str, Any] = {}
    state = call.state
    # An object with `__slots__` has two dicts of attributes, either of which may be None.
    dicts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if all(each is None or (isinstance(each, Call) and each.has_only_names) for each in dicts):
        for each in filter(None, dicts):
            contents |= each.attributes()
    else:
        contents["state"] = state
    if call.items:
        contents.setdefault("items", call.items)
    if call.arguments and _class_of(name, call) == name:
        contents.setdefault("args", call.arguments)
    return contents
