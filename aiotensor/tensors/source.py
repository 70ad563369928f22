"""The caller's state as a tree of entries. What cannot be stored is refused here, by path."""

import ctypes
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

import numpy
import torch
from msgspec import Struct

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.memory import address_of
from aiotensor.format import dtypes, limits, tree
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import Kind, TensorEntry, Tree
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.save.blocks import BlockPart
from aiotensor.tensors import frameworks, gather, ops
from aiotensor.tensors.devices import HOST, Device, DeviceCache
from aiotensor.tensors.options import CudaContext

_GROUP_NBYTES = 32 << 20


class _Held(Struct, gc=False):
    name: str
    value: Any
    device: Device | None
    """None for a NumPy array."""
    version: int | None


class StateSource:
    """The supply of a save. Made in a worker."""

    def __init__(
        self, state: object, cuda_context: CudaContext, *, arrays_are_tensors: bool = False
    ) -> None:
        self._array_kind: Kind = "tensor" if arrays_are_tensors else "ndarray"
        self.allocator: Allocator = allocate_pageable
        self._devices = DeviceCache(cuda_context)
        self._held: dict[TensorEntry, _Held] = {}
        self._from_paddle: dict[int, tuple[object, torch.Tensor]] = {}
        self._by_memory: dict[Hashable, TensorEntry] = {}
        self.tree = self._convert(state, "", 0)
        tree.check_names(self.tree)

    def _convert(self, node: object, name: str, depth: int) -> Tree:
        if frameworks.is_paddle(node):
            if id(node) not in self._from_paddle:  # so that ties stay
                self._from_paddle[id(node)] = node, frameworks.as_torch(node)
            _, node = self._from_paddle[id(node)]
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
        if problem := ops.why_unsupported(tensor):
            raise TypeError(f"{name!r} is {problem}, which cannot be stored")
        dtype, shape = ops.dtype_name(tensor.dtype), tuple(tensor.shape)
        identity = ops.memory_identity(tensor)
        if identity not in self._by_memory:
            is_meta = tensor.is_meta and tensor.numel() > 0
            entry = self._by_memory[identity] = TensorEntry(
                dtype, shape, tensor.nbytes, is_meta=is_meta
            )
            device = self._devices.of(tensor)
            if device.allocator is not allocate_pageable:
                self.allocator = device.allocator
            self._held[entry] = _Held(name, tensor, device, _version_of(tensor))
        return self._by_memory[identity]

    def _array_entry(self, value: Any, name: str) -> TensorEntry:
        if value.dtype.name not in dtypes.NUMPY or isinstance(value, numpy.ma.MaskedArray):
            raise TypeError(
                f"{name!r} is a {type(value).__name__} of {value.dtype}, which cannot be stored"
            )
        if id(value) not in self._by_memory:
            kind: Kind = self._array_kind if isinstance(value, numpy.ndarray) else "npscalar"
            entry = self._by_memory[id(value)] = TensorEntry(
                value.dtype.name, value.shape, value.nbytes, kind=kind
            )
            self._held[entry] = _Held(name, value, None, None)
        return self._by_memory[id(value)]

    def reading_pass(self, placements: Sequence[Placement]) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def ready(self, count: int) -> None:
        pass

    def release(self, parts: Sequence[BlockPart]) -> None:
        pass

    def groups(self) -> list[list[TensorEntry]]:
        """The tensors with data, in lots that are worth a job each."""
        groups: list[list[TensorEntry]] = []
        nbytes = _GROUP_NBYTES
        for entry in self._held:
            if nbytes >= _GROUP_NBYTES:
                groups.append([])
                nbytes = 0
            groups[-1] += [entry] if entry.stored_nbytes else []
            nbytes += entry.nbytes
        return groups

    def snapshot(self, entries: Sequence[TensorEntry]) -> None:
        """Copy these to the host, and let go of the caller's."""
        for entry in entries:
            copy = ops.empty_on_host((entry.nbytes,), torch.uint8)
            ops.prefer_huge([copy])
            whole = BlockPart(0, entry, 0, entry.nbytes, 0, b"")
            self.gather([whole], ops.memory_of(copy, 0, entry.nbytes))
            held = self._held[entry]
            _check_unchanged(held)
            shaped = copy.view(ops.torch_dtype(entry.dtype)).view(entry.shape)
            self._held[entry] = _Held(held.name, shaped, HOST, None)

    def gather(self, parts: Sequence[BlockPart], block: memoryview, /) -> None:
        by_device: dict[Device, list[tuple[torch.Tensor, int, memoryview]]] = {}
        for part in parts:
            entry, start = part.entry, part.start
            buffer = block[part.position : part.position + part.nbytes]
            held = self._held[entry]
            if held.device is None:
                gather.from_array(numpy.asarray(held.value), start, buffer)
                continue
            # Its memory is read by address, so it must still be what it was.
            is_same = held.value.shape == entry.shape and held.value.nbytes == entry.nbytes
            if not is_same or not ops.is_backed(held.value):
                raise _changed(held.name)
            if held.device.is_host and gather.is_plain(held.value):
                source = held.value.data_ptr() + start
                ctypes.memmove(address_of(buffer), source, len(buffer))
            else:
                by_device.setdefault(held.device, []).append((held.value, start, buffer))
        for device, copies in by_device.items():
            gather.from_tensors(copies, device)

    def check_unchanged(self) -> None:
        """Best effort: fused optimizers and writes through `.data` leave no trace."""
        for held in self._held.values():
            _check_unchanged(held)


def _check_unchanged(held: _Held) -> None:
    if held.version is not None and held.version != _version_of(held.value):
        raise _changed(held.name)


def _changed(name: str) -> SourceChangedError:
    return SourceChangedError(f"tensor {name!r} was changed while it was being saved")


def _version_of(tensor: torch.Tensor) -> int | None:
    with suppress(RuntimeError):  # tensors made in inference mode keep no count
        return int(tensor._version)  # autograd's counter has no other name
    return None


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
