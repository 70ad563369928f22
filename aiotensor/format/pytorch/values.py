"""Converting the description of a pickle into a tree.

This module recognizes the calls with which torch rebuilds tensors, and a few standard types. Every
other object becomes a `Placeholder`.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, tree
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Extent, Placeholder, TensorEntry, Tile, Tree, tensor_nbytes
from aiotensor.format.pytorch.pickles import Call, Global, Reference
from aiotensor.format.view import View

_STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
# The `struct` format character for each NumPy type code.
_NUMPY_SCALARS = {
    "f2": "e", "f4": "f", "f8": "d", "b1": "?",
    "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q",
}  # fmt: skip
_DICTS = (
    "builtins.dict",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
)
_SIMPLE_TYPES = (type(None), bool, int, float, str, bytes)
# The conversion assumes well-formed arguments. `build` turns these errors into a `FormatError`.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, struct.error)


@dataclass(frozen=True)
class Storage:
    """A storage that the pickle refers to: a flat array that one or more tensors are views of."""

    key: str
    """The name under which the file stores the bytes."""
    dtype: str
    nbytes: int
    window: range | None
    """The byte range that the reference is restricted to. Only very old files have one."""

    @classmethod
    def of(cls, reference: Reference) -> "Storage | None":
        """Return the storage that a persistent id refers to, or None if it is not a storage."""
        match reference.fields:
            case ("storage", Global(name), str(key) | int(key), _, int(count), *rest) if count >= 0:
                kind = name.rpartition(".")[2].removesuffix("Storage")
                dtype = _STORAGE_DTYPES.get(kind)
                if dtype is None:
                    raise FormatError(
                        f"the pickle has a storage of the unknown class {name[:80]!r}"
                    )
                width = ITEMSIZE[dtype]
                return cls(str(key), dtype, count * width, _storage_window(rest, count, width))
            case ("TensorizerPickler", *_):
                raise FormatError("its tensors are in the file beside it that ends in .tensors")
        return None


def _storage_window(fields: list[Any], count: int, width: int) -> range | None:
    """Return the byte range that a reference's last field selects from its storage, if any."""
    match fields:
        case [(_, int(first), int(length))] if 0 <= first <= first + length <= count:
            return range(first * width, (first + length) * width)
        case [tuple()]:
            raise FormatError("a view of a storage lies outside it")
    return None


class TreeBuilder:
    """Builds the tree of one file. Equal views of a storage become one entry, so they are tied.

    Args:
        extent_of: Returns the extent of a storage, given the dtype that it is read as.
        steps: The number of opcodes in the pickle, which bounds the size of the tree.
    """

    def __init__(self, extent_of: Callable[[Storage, str], Extent], steps: int) -> None:
        self._extent_of = extent_of
        self._entries: dict[object, TensorEntry] = {}
        # A pickle can refer to the same list many times at every level, so a small pickle can
        # describe an exponentially large tree.
        self._max_nodes = 4 * steps + 100_000
        self._node_count = 0

    def omitted(self, references: list[Reference]) -> list[str]:
        """After `build`, describe the storages that no tensor in the tree uses.

        Their tensors are inside objects that became placeholders.
        """
        used = {key[0] for key in self._entries if isinstance(key, tuple)}
        storages = filter(None, map(Storage.of, references))
        unused = {storage.key for storage in storages} - used
        return [f"the data of {len(unused)} tensors within placeholders"] if unused else []

    def build(self, root: Any) -> Tree:
        """Return the tree for the value that `PickleMachine.run` returned."""
        try:
            structure = self._convert(root, 0)
        except _MALFORMED:
            raise FormatError("the pickle describes a tensor or a value wrongly") from None
        tree.check_names(structure)
        return structure

    def _convert(self, node: Any, depth: int) -> Tree:
        self._node_count += 1
        limits.check(
            "the number of values, shared ones counted each time,",
            self._node_count,
            self._max_nodes,
        )
        if isinstance(node, _SIMPLE_TYPES):
            return node
        limits.check("the nesting depth", depth + 1, limits.NESTING)
        if isinstance(node, list | tuple):
            return type(node)([self._convert(item, depth + 1) for item in node])
        if isinstance(node, Call) and isinstance(node.function, Global):
            return self._convert_call(node.function.name, node, depth)
        return Placeholder(node.name if isinstance(node, Global) else type(node).__name__.lower())

    def _convert_call(self, name: str, call: Call, depth: int) -> Tree:
        """Return the value that calling the function `name` stands for, or a placeholder."""
        arguments = call.arguments
        if name in _DICTS:
            return self._convert_dict(name, call, depth)
        match name.removeprefix("torch._utils.").replace("numpy._core", "numpy.core"):
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._convert_tensor(arguments[:4], None, arguments[6:7])
            case "_rebuild_tensor_v3":
                return self._convert_tensor(
                    arguments[:4], _dtype_name(arguments[6]), arguments[7:8]
                )
            case "_rebuild_meta_tensor_no_storage":
                dtype, shape = _dtype_name(arguments[0]), self._counts(arguments[1])
                nbytes = tensor_nbytes(dtype, shape)
                entry = TensorEntry(dtype, shape, nbytes, is_meta=nbytes > 0)
                return self._entries.setdefault(call, entry)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self._convert(arguments[0], depth + 1)
            case "_rebuild_device_tensor_from_cpu_tensor":
                inner = self._convert(arguments[0], depth + 1)
                return inner if inner.dtype == _dtype_name(arguments[1]) else Placeholder(name)
            case "torch._tensor._rebuild_from_type_v2":
                return self._convert(Call(arguments[0], arguments[2]), depth + 1)
            case "torch.Size":
                return self._counts(call)
            case "_codecs.encode" if arguments[1:] == ("latin1",):
                # Protocols 0 to 2 store bytes this way. Each use copies them, so count the size.
                self._node_count += len(arguments[0]) >> 10
                return str.encode(arguments[0], "latin1")
            case "builtins.bytes" | "__builtin__.bytes" if arguments == ():
                return b""
            case "torch.torch_version.TorchVersion" if isinstance(arguments[0], str):
                return arguments[0]
            case "numpy.core.multiarray.scalar" if code := _scalar_format(arguments[0]):
                return struct.unpack(code, self._convert(arguments[1], depth + 1))[0]
        return Placeholder("numpy.ndarray" if name.endswith("multiarray._reconstruct") else name)

    def _convert_dict(self, name: str, call: Call, depth: int) -> Tree:
        mapping: dict[Any, Tree] = OrderedDict() if name.endswith("OrderedDict") else {}
        pairs = list(zip(call.items[::2], call.items[1::2], strict=True))
        # A Counter, and an OrderedDict from Python 2, pass their items as the only argument.
        if call.arguments and not name.endswith("defaultdict"):
            [initial] = call.arguments
            if isinstance(initial, Call):
                items = initial.items
            else:
                items = [item for pair in initial for item in pair]
            pairs[:0] = zip(items[::2], items[1::2], strict=True)
        unusual_key_count = sum(
            type(key) is not str and not (type(key) is int and abs(key) < 1 << 60)
            for key, _ in pairs
        )
        limits.check(
            "the number of a dict's keys that are not text or integers",
            unusual_key_count,
            limits.ODD_KEYS,
        )
        for key, value in pairs:
            mapping[self._convert_key(key, depth)] = self._convert(value, depth + 1)
        if isinstance(mapping, OrderedDict) and call.state is not None:
            state = self._convert(call.state, depth + 1)
            versions = state.get("_metadata") if isinstance(state, dict) else None
            has_only_simple_values = all(
                isinstance(leaf, _SIMPLE_TYPES) for _, leaf in tree.leaves(versions)
            )
            if isinstance(versions, dict) and has_only_simple_values:
                vars(mapping)["_metadata"] = versions
        return mapping

    def _convert_key(self, key: Any, depth: int) -> Any:
        """Convert a dict key, and limit the size of a key that is not a string."""
        converted = self._convert(key, depth + 1)
        if type(converted) is str:
            return converted
        length = 0
        for _, leaf in tree.leaves(converted):
            length += len(leaf) if isinstance(leaf, str | bytes) else 1
            limits.check("the length of a key that is not text", length, 1000)
            if isinstance(leaf, int):
                limits.check("an integer key's size in bits", leaf.bit_length(), limits.KEY_BITS)
            elif isinstance(leaf, TensorEntry):
                return Placeholder("torch.Tensor")
        return converted

    def _counts(self, node: Any) -> tuple[int, ...]:
        """Return a shape or strides as a tuple, after checking that each number is in range."""
        counts = node.arguments[0] if isinstance(node, Call) else node  # a Call is a torch.Size
        limits.check("a tensor's rank", len(counts), limits.RANK)
        if any(
            type(count) is not int or not 0 <= count <= limits.TENSOR_NBYTES for count in counts
        ):
            raise ValueError
        return tuple(counts)

    def _convert_tensor(self, arguments: Any, dtype: str | None, metadata: Any) -> TensorEntry:
        """Return the entry for a call to one of torch's `_rebuild_tensor` functions.

        Args:
            arguments: The storage's reference, and the offset, shape and strides in elements.
            dtype: The tensor's dtype, or None to use the storage's.
            metadata: Empty, or a tuple with the dict of torch's conjugate and negative bits.
        """
        reference, offset, shape, strides = arguments
        storage = Storage.of(reference)
        if storage is None:
            raise ValueError
        dtype, shape = dtype or storage.dtype, self._counts(shape)
        nbytes, width = tensor_nbytes(dtype, shape), ITEMSIZE[dtype]
        window = range(storage.nbytes) if storage.window is None else storage.window
        # The stride of an axis of length 1 has no effect. It is set to zero, so that views that
        # differ only in such a stride are tied.
        strides = tuple(
            stride if length > 1 else 0
            for length, stride in zip(shape, self._counts(strides), strict=True)
        )
        view = View(self._counts([offset])[0] + window.start // width, shape, strides)
        if nbytes and (view.offset + view.span) * width > window.stop:
            raise FormatError(f"a tensor reaches outside its storage {storage.key!r}")
        bits = {}
        if metadata and metadata[0]:
            items = iter(metadata[0].items)  # alternating keys and values
            bits = dict(zip(items, items, strict=True))
        is_conj, is_neg = bits.get("conj") is True, bits.get("neg") is True
        if (is_conj and "complex" not in dtype) or (is_neg and dtype == "bool"):
            raise ValueError
        extent = self._extent_of(storage, dtype)
        needs_no_tile = view.is_dense and not (view.offset or is_conj or is_neg)
        tile = Tile(extent, view, (0,) * len(shape), is_conj, is_neg)
        tiles = () if needs_no_tile or not nbytes else (tile,)
        key = (storage.key, dtype, view, is_conj, is_neg)
        if key not in self._entries:
            self._entries[key] = TensorEntry(dtype, shape, nbytes, extent, tiles=tiles)
            limits.check("the tensor count", len(self._entries), limits.TENSORS)
        return self._entries[key]


def _dtype_name(node: Global) -> str:
    return node.name.removeprefix("torch.")


def _scalar_format(dtype: Any) -> str | None:
    """Return the `struct` format for a pickled NumPy dtype, or None if it is not supported."""
    match dtype:
        case Call(Global("numpy.dtype"), (str(code), *_), (_, str(order), *_)) if (
            code in _NUMPY_SCALARS
        ):
            return (">" if order == ">" else "<") + _NUMPY_SCALARS[code]
    return None
