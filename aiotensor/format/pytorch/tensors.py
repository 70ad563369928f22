"""Recognizing the calls with which torch rebuilds tensors, in the description of a pickle."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from aiotensor.core.errors import FormatError
from aiotensor.format import limits, tree
from aiotensor.format.composite import Composite
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.manifest import Extent, TensorEntry, Tile, Tree, tensor_nbytes
from aiotensor.format.pytorch.pickles import Call, Global, Reference
from aiotensor.format.view import View

_STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128", "Untyped": "uint8",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
# How many values one element of a storage holds, if that is more than one.
_PACKED = {"quint4x2": 2, "quint2x4": 4}
# Before version 0.4, torch pickled these classes with the tensor in their state.
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?(Double|Float|Half|Long|Int|Short|Char|Byte|)Tensor")
_OLD_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_PARAMETERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
)
# The conversion assumes well-formed arguments, and these errors say that they were not.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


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
            case ("storage", Global(name), str(key) | int(key), _, int(count), *rest):
                is_key_huge = isinstance(key, int) and key.bit_length() > 64
                if is_key_huge or not 0 <= count <= limits.TENSOR_NBYTES >> 4:
                    raise FormatError("the pickle has a storage whose key or size is out of range")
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


class TensorReader:
    """Creates the entries of one file. Equal views of a storage become one entry.

    Args:
        extent_of: Returns the extent of a storage, given the dtype that it is read as.
    """

    def __init__(self, extent_of: Callable[[Storage, str], Extent]) -> None:
        self._extent_of = extent_of
        self._entries: dict[object, TensorEntry] = {}
        self._entry_of: dict[Reference, TensorEntry] = {}
        self._part_of: dict[TensorEntry, TensorEntry] = {}

    def unused(self, structure: Tree, references: Sequence[Reference]) -> list[Reference]:
        """Return the references to tensors and storages that have no entry in `structure`."""
        used = {leaf for _, leaf in tree.leaves(structure) if isinstance(leaf, TensorEntry)}
        used.update(whole for whole, part in self._part_of.items() if part in used)
        unused = []
        for reference in references:
            # In the tar layout, a reference stands for a call that has the storage's reference.
            target = reference.target or reference
            storage = target.arguments[0] if isinstance(target, Call) else target
            if isinstance(storage, Reference) and self._entry_of.get(storage) not in used:
                unused += [reference] if Storage.of(storage) else []
        return unused

    def dense(self, call: Call) -> TensorEntry | None:
        """Return the entry for a call that creates a dense tensor, or None for any other call."""
        arguments = call.arguments
        try:
            match call.name:
                case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor":
                    return self._entry(arguments[:4], None, arguments[6:7])
                case "torch._utils._rebuild_tensor_v3":
                    return self._entry(arguments[:4], _dtype_name(arguments[6]), arguments[7:8])
                case "torch._utils._rebuild_meta_tensor_no_storage":
                    dtype, shape = _dtype_name(arguments[0]), _counts(arguments[1])
                    nbytes = tensor_nbytes(dtype, shape)
                    entry = TensorEntry(dtype, shape, nbytes, is_meta=nbytes > 0)
                    return self._entries.setdefault(call, entry)
                case str(name) if isinstance(call.state, tuple) and len(call.state) == 4:
                    if name in _OLD_VARIABLES or _OLD_TENSOR.fullmatch(name):
                        return self._entry(call.state, None, ())
        except FormatError:
            raise
        except _MALFORMED:
            raise FormatError("the pickle describes a tensor wrongly") from None
        return None

    def whole_storage(self, reference: Reference) -> TensorEntry | None:
        """Return a storage that was saved by itself as a tensor of one dimension."""
        storage = Storage.of(reference)
        if storage is None:
            return None
        nbytes = storage.nbytes if storage.window is None else len(storage.window)
        return self._entry((reference, 0, (nbytes // ITEMSIZE[storage.dtype],), (1,)), None, ())

    def unwrapped(self, call: Call) -> Any:
        """Return the tensor that a call only wraps, as a parameter does, or None."""
        match call.name, call.arguments:
            case name, (tensor, *_) if name in _PARAMETERS:
                return tensor
            case name, () if name in _OLD_VARIABLES and isinstance(call.state, tuple):
                return call.state[0]
            case "torch._tensor._rebuild_from_type_v2", (function, _, tuple(arguments), state):
                # A subclass that has no data of its own keeps its tensors in its state.
                is_wrapper = function == Global("torch._utils._rebuild_wrapper_subclass")
                return Call(function, arguments, state if is_wrapper else None)
            case "torch._utils._rebuild_device_tensor_from_cpu_tensor", (tensor, dtype, *_):
                entry = self.dense(tensor)
                return tensor if entry and entry.dtype == _dtype_name(dtype) else None
        return None

    def composite(self, call: Call, convert: Callable[[Any], Tree]) -> Composite | None:
        """Return the node for a sparse, quantized or nested tensor, or None for any other call."""

        def part(node: Any) -> Tree:
            converted = convert(node)
            return self._as_part(converted) if isinstance(converted, TensorEntry) else converted

        parts: dict[str | int, Tree]
        match call.name, call.arguments:
            case "torch._utils._rebuild_sparse_tensor", (layout, tuple(data)):
                parts = {"layout": convert(layout)}
                if parts["layout"].parts["name"] == "sparse_coo":
                    indices, values, shape, is_coalesced = (*data, None)[:4]
                    parts |= {"indices": part(indices), "is_coalesced": convert(is_coalesced)}
                else:
                    compressed, plain, values, shape = data
                    parts |= {"compressed_indices": part(compressed), "plain_indices": part(plain)}
                parts |= {"values": convert(values), "shape": _counts(shape)}
                return Composite.of("torch.sparse", parts)
            case "torch._utils._rebuild_nested_tensor", (buffer, sizes, strides, offsets):
                parts = {"buffer": convert(buffer), "sizes": part(sizes), "strides": part(strides)}
                return Composite.of("torch.nested", parts | {"offsets": part(offsets)})
            case "torch._utils._rebuild_qtensor", (_, _, _, _, (_, *quantizer), *_):
                parts = self._quantized_data(*call.arguments[:4])
                names = ["scale", "zero_point"]
                names = names if len(quantizer) == 2 else ["scales", "zero_points", "axis"]
                parts |= dict(zip(names, map(part, quantizer), strict=True))
                return Composite.of("torch.quantized", parts)
        return None

    def _quantized_data(
        self, reference: Reference, offset: Any, shape: Any, strides: Any
    ) -> dict[str | int, Tree]:
        """Return the parts of a quantized tensor that say what its integers are."""
        dtype = reference.fields[1].name.rpartition(".")[2].removesuffix("Storage").lower()
        shape = _counts(shape)
        if dtype in _PACKED:
            if offset or not View(0, shape, _counts(strides)).is_dense:
                raise ValueError
            count = packed_count(shape, _PACKED[dtype])
            data = self._entry((reference, 0, (count,), (1,)), None, ())
        else:
            data = self._entry((reference, offset, shape, strides), None, ())
        dtype_node = Composite.of("torch.dtype", {"name": dtype})
        return {"data": self._as_part(data), "shape": shape, "dtype": dtype_node}

    def _as_part(self, entry: TensorEntry) -> TensorEntry:
        return self._part_of.setdefault(entry, replace(entry, kind="part"))

    def _entry(self, arguments: Any, dtype: str | None, metadata: Any) -> TensorEntry:
        """Return the entry for a call to one of torch's `_rebuild_tensor` functions.

        Args:
            arguments: The storage's reference, and the offset, shape and strides in elements.
            dtype: The tensor's dtype, or None to use the storage's.
            metadata: Empty, or a tuple with the dict of torch's conjugate and negative bits.
        """
        reference, offset, shape, strides = arguments
        reference = reference.target or reference
        storage = Storage.of(reference)
        if storage is None:
            raise ValueError
        dtype, shape = dtype or storage.dtype, _counts(shape)
        nbytes, width = tensor_nbytes(dtype, shape), ITEMSIZE[dtype]
        window = range(storage.nbytes) if storage.window is None else storage.window
        # The stride of an axis of length 1 has no effect. It is set to zero, so that views that
        # differ only in such a stride are tied.
        strides = tuple(
            stride if length > 1 else 0
            for length, stride in zip(shape, _counts(strides), strict=True)
        )
        view = View(_counts([offset])[0] + window.start // width, shape, strides)
        if nbytes and (view.offset + view.span) * width > window.stop:
            raise FormatError(f"a tensor reaches outside its storage {storage.key!r}")
        bits = {}
        if metadata and metadata[0]:
            items = iter(metadata[0].items[:8])  # alternating keys and values
            bits = {key: bit for key, bit in zip(items, items, strict=True) if type(key) is str}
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
        self._entry_of[reference] = self._entries[key]
        return self._entries[key]


def packed_count(shape: Sequence[int], per_element: int) -> int:
    """Return how many elements store a quantized tensor. Each row starts a new element."""
    return math.prod(shape[:-1]) * -(-shape[-1] // per_element) if shape else 1


def _dtype_name(node: Global) -> str:
    return node.name.removeprefix("torch.")


def _counts(node: Any) -> tuple[int, ...]:
    """Return a shape or strides as a tuple, after checking that each number is in range."""
    counts = node.arguments[0] if isinstance(node, Call) else node  # a Call is a torch.Size
    limits.check("a tensor's rank", len(counts), limits.RANK)
    if any(type(count) is not int or not 0 <= count <= limits.TENSOR_NBYTES for count in counts):
        raise ValueError
    return tuple(counts)
