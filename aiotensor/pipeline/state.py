"""The caller's state as a tree of entries. What cannot be stored is refused here, by path."""

import ctypes
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from msgspec import Struct

from aiotensor._errors import SourceChangedError
from aiotensor.format import dtypes, limits, tree
from aiotensor.format.manifest import Kind, TensorEntry, Tree
from aiotensor.pipeline import gather, tensors
from aiotensor.pipeline.budget import Allocator, pageable
from aiotensor.pipeline.caller import Caller
from aiotensor.pipeline.places import Place, Places


class _Held(Struct, gc=False):
    name: str
    value: Any
    place: Place | None
    """None for a NumPy array."""
    version: int | None


class State:
    """What one save reads from. Made and used in workers."""

    def __init__(self, state: object, caller: Caller) -> None:
        self.allocator: Allocator = pageable
        self._places = Places(caller)
        self._held: dict[TensorEntry, _Held] = {}
        self._by_memory: dict[Hashable, TensorEntry] = {}
        self.tree = self._convert(state, "", 0)
        tree.check_names(self.tree)

    def _convert(self, node: object, name: str, depth: int) -> Tree:
        if isinstance(node, torch.Tensor):
            return self._tensor_entry(node, name)
        if isinstance(node, numpy.ndarray | numpy.number | numpy.bool_):
            return self._array_entry(node, name)
        if not isinstance(node, Mapping | list | tuple):
            return _plain(node, name)
        if depth == limits.NESTING:
            raise ValueError(f"{name[:200]!r} contains itself or is nested over {depth} deep")
        prefix = f"{name}." if depth else ""
        if not isinstance(node, Mapping):
            items = [self._convert(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        mapping: dict[str | int, Tree] = OrderedDict() if isinstance(node, OrderedDict) else {}
        for key, value in list(node.items()):
            key = _key(key, name)
            mapping[key] = self._convert(value, f"{prefix}{key}", depth + 1)
        if isinstance(node, OrderedDict) and getattr(node, "_metadata", None) is not None:
            vars(mapping)["_metadata"] = self._versions(vars(node)["_metadata"], prefix, depth)
        return mapping

    def _versions(self, versions: object, prefix: str, depth: int) -> Tree:
        plain = self._convert(versions, f"{prefix}_metadata", depth + 1)
        has_tensors = any(isinstance(leaf, TensorEntry) for _, leaf in tree.leaves(plain))
        if has_tensors or not isinstance(plain, dict):
            raise TypeError(f"'{prefix}_metadata' must be a dict of plain values")
        return plain

    def _tensor_entry(self, tensor: torch.Tensor, name: str) -> TensorEntry:
        dtype = _storable_dtype(tensor, name)
        shape = tuple(tensor.shape)
        identity = _memory_identity(tensor, shape)
        if identity not in self._by_memory:
            is_meta = tensor.is_meta and tensor.numel() > 0
            entry = self._by_memory[identity] = TensorEntry(
                dtype, shape, tensor.nbytes, is_meta=is_meta
            )
            place = self._places.of(tensor)
            if place.allocator is not pageable:
                self.allocator = place.allocator
            self._held[entry] = _Held(name, tensor, place, _version_of(tensor))
        return self._by_memory[identity]

    def _array_entry(self, value: Any, name: str) -> TensorEntry:
        if value.dtype.name not in dtypes.NUMPY or isinstance(value, numpy.ma.MaskedArray):
            raise TypeError(
                f"{name!r} is a {type(value).__name__} of {value.dtype}, which cannot be stored"
            )
        if id(value) not in self._by_memory:
            kind: Kind = "ndarray" if isinstance(value, numpy.ndarray) else "npscalar"
            entry = self._by_memory[id(value)] = TensorEntry(
                value.dtype.name, value.shape, value.nbytes, kind=kind
            )
            self._held[entry] = _Held(name, value, None, None)
        return self._by_memory[id(value)]

    def copy_out(self, parts: list[tuple[TensorEntry, int, memoryview]]) -> None:
        """Fill each buffer with its entry's bytes, from the start given."""
        by_place: dict[Place, list[tuple[torch.Tensor, int, memoryview]]] = {}
        for entry, start, buffer in parts:
            held = self._held[entry]
            if held.place is None:
                gather.from_array(numpy.asarray(held.value), start, buffer)
                continue
            # Its memory is read by address, so it must still be what it was.
            if held.value.shape != entry.shape or held.value.nbytes != entry.nbytes:
                raise _changed(held.name)
            if held.place.is_host and gather.is_plain(held.value):
                source = held.value.data_ptr() + start
                ctypes.memmove(tensors.address_of(buffer), source, len(buffer))
            else:
                by_place.setdefault(held.place, []).append((held.value, start, buffer))
        for place, copies in by_place.items():
            gather.from_tensors(copies, place)

    def check_unchanged(self) -> None:
        """Best effort: fused optimizers and writes through `.data` leave no trace."""
        for held in self._held.values():
            if held.version is not None and held.version != _version_of(held.value):
                raise _changed(held.name)


def _changed(name: str) -> SourceChangedError:
    return SourceChangedError(f"tensor {name!r} was changed while it was being saved")


def _version_of(tensor: torch.Tensor) -> int | None:
    with suppress(RuntimeError):  # tensors made in inference mode keep no count
        return int(tensor._version)  # autograd's counter has no other name
    return None


def _memory_identity(tensor: torch.Tensor, shape: tuple[int, ...]) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if not tensor.numel():
        return id(tensor)
    # A storage has one Python object for as long as it lives. Meta storages have no address.
    view = (tensor.storage_offset(), shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return id(tensor.untyped_storage()), tensor.dtype, view


def _storable_dtype(tensor: torch.Tensor, name: str) -> str:
    dtype = tensors.dtype_name(tensor.dtype)
    if tensor.is_quantized or dtype not in dtypes.ITEMSIZE:
        kind = f"a quantized tensor ({dtype})"
    elif tensor.is_nested:
        kind = "a nested tensor"
    elif tensor.layout != torch.strided:
        kind = f"a sparse or otherwise unstrided tensor ({tensor.layout})"
    elif torch.nn.parameter.is_lazy(tensor):
        kind = "an uninitialized lazy parameter"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = f"a {type(tensor).__name__}, with no plain data of its own"
    elif tensor.numel() and not tensor.untyped_storage().nbytes():
        kind = "a tensor whose storage was freed"
    elif tensor.dim() > limits.RANK:
        kind = f"a tensor of rank over {limits.RANK}"
    else:
        return dtype
    raise TypeError(f"{name!r} is {kind}, which cannot be stored")


def _plain(value: object, name: str) -> object:
    """Subclasses, such as torch's version string, are stored as their base."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, str):
        try:
            return str.encode(value).decode()
        except UnicodeEncodeError:
            raise ValueError(f"{name!r} has text that is not valid Unicode") from None
    advice = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
    where = repr(name) if name else "the state"
    raise TypeError(f"{where} is of type {type(value).__name__}, which cannot be stored{advice}")


def _key(key: object, name: str) -> str | int:
    if isinstance(key, bool) or not isinstance(key, str | int):
        where = repr(name) if name else "the state"
        raise TypeError(f"{where} has the key {key!r}, which is not a string or an integer")
    if isinstance(key, str):
        return str(_plain(key, name))
    if key.bit_length() > limits.KEY_BITS:
        raise ValueError(f"{name!r} has an integer key of over {limits.KEY_BITS} bits")
    return int(key)
