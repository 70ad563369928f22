"""Turns the caller's state into a tree of `TensorEntry` values, and supplies their bytes to a save.

A value that cannot be stored is rejected while the tree is built, with an error that gives the
value's flat name.
"""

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

# Tensors are snapshotted in groups of about this size, so that each is worth a job for a worker.
_SNAPSHOT_GROUP_NBYTES = 32 << 20


class _LiveTensor(Struct, gc=False):
    """The tensor or NumPy value that holds the bytes of an entry."""

    name: str
    value: Any
    device: Device | None
    """None for a NumPy value."""
    version: int | None
    """torch's count of in-place writes when the save began, or None if there is none to check."""


class StateSource:
    """The pipeline's `TensorSource` for state that is already in memory. Create it in a worker.

    The source refers to the caller's tensors and does not copy them, unless `snapshot` is called.
    Tied tensors become one entry. With `arrays_are_tensors`, NumPy arrays are stored as tensors;
    otherwise they are marked to load as arrays again.
    """

    def __init__(
        self, state: object, cuda_context: CudaContext, *, arrays_are_tensors: bool = False
    ) -> None:
        self._array_kind: Kind = "tensor" if arrays_are_tensors else "ndarray"
        self.allocator: Allocator = allocate_pageable
        self._devices = DeviceCache(cuda_context)
        self._live: dict[TensorEntry, _LiveTensor] = {}
        self._paddle_tensors: dict[int, tuple[object, torch.Tensor]] = {}
        """Each Paddle tensor by id, with its torch view. Holding the tensor keeps its id unique."""
        self._entries_by_memory: dict[Hashable, TensorEntry] = {}
        self.tree = self._convert(state, "", 0)
        tree.check_names(self.tree)

    def _convert(self, node: object, name: str, depth: int) -> Tree:
        """Return a copy of `node` with an entry in place of each tensor."""
        if frameworks.is_paddle(node):
            if id(node) not in self._paddle_tensors:  # convert once, so that tied tensors stay tied
                self._paddle_tensors[id(node)] = node, frameworks.to_torch(node)
            _, node = self._paddle_tensors[id(node)]
        if isinstance(node, torch.Tensor):
            return self._tensor_entry(node, name)
        if isinstance(node, numpy.ndarray | numpy.number | numpy.bool_):
            return self._array_entry(node, name)
        if not isinstance(node, Mapping | list | tuple):
            return _to_primitive(node, name)
        if depth == limits.NESTING:
            raise ValueError(f"{name[:200]!r} contains itself or is nested over {depth} deep")
        prefix = f"{name}." if depth else ""
        if not isinstance(node, Mapping):
            items = [self._convert(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        mapping: dict[str | int, Tree] = OrderedDict() if isinstance(node, OrderedDict) else {}
        for key, value in list(node.items()):
            key = _to_key(key, name)
            mapping[key] = self._convert(value, f"{prefix}{key}", depth + 1)
        if isinstance(node, OrderedDict) and getattr(node, "_metadata", None) is not None:
            metadata = self._convert_metadata(vars(node)["_metadata"], prefix, depth)
            vars(mapping)["_metadata"] = metadata
        return mapping

    def _convert_metadata(self, metadata: object, prefix: str, depth: int) -> Tree:
        """Convert the `_metadata` attribute of a state dict, where torch keeps module versions."""
        converted = self._convert(metadata, f"{prefix}_metadata", depth + 1)
        has_tensors = any(isinstance(leaf, TensorEntry) for _, leaf in tree.leaves(converted))
        if has_tensors or not isinstance(converted, dict):
            raise TypeError(f"'{prefix}_metadata' must be a dict without tensors")
        return converted

    def _tensor_entry(self, tensor: torch.Tensor, name: str) -> TensorEntry:
        if problem := ops.why_unsupported(tensor):
            raise TypeError(f"{name!r} is {problem}, which cannot be stored")
        dtype, shape = ops.dtype_name(tensor.dtype), tuple(tensor.shape)
        identity = ops.memory_identity(tensor)
        if identity not in self._entries_by_memory:
            is_meta = tensor.is_meta and tensor.numel() > 0
            entry = TensorEntry(dtype, shape, tensor.nbytes, is_meta=is_meta)
            self._entries_by_memory[identity] = entry
            device = self._devices.device_of(tensor)
            if device.allocator is not allocate_pageable:  # one GPU tensor pins all staging buffers
                self.allocator = device.allocator
            self._live[entry] = _LiveTensor(name, tensor, device, _version_of(tensor))
        return self._entries_by_memory[identity]

    def _array_entry(self, value: Any, name: str) -> TensorEntry:
        if value.dtype.name not in dtypes.NUMPY or isinstance(value, numpy.ma.MaskedArray):
            raise TypeError(
                f"{name!r} is a {type(value).__name__} of {value.dtype}, which cannot be stored"
            )
        if id(value) not in self._entries_by_memory:
            kind: Kind = self._array_kind if isinstance(value, numpy.ndarray) else "npscalar"
            entry = TensorEntry(value.dtype.name, value.shape, value.nbytes, kind=kind)
            self._entries_by_memory[id(value)] = entry
            self._live[entry] = _LiveTensor(name, value, None, None)
        return self._entries_by_memory[id(value)]

    # Every tensor is in memory from the start, so the next three methods have nothing to do.

    def reading_pass(self, placements: Sequence[Placement]) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def wait_ready(self, count: int) -> None:
        pass

    def release(self, parts: Sequence[BlockPart]) -> None:
        pass

    def snapshot_groups(self) -> list[list[TensorEntry]]:
        """Divide the entries that have data into groups, each for one call of `snapshot`."""
        groups: list[list[TensorEntry]] = []
        group_nbytes = 0
        for entry in self._live:
            if not groups or group_nbytes >= _SNAPSHOT_GROUP_NBYTES:
                groups.append([])
                group_nbytes = 0
            if entry.stored_nbytes:
                groups[-1].append(entry)
            group_nbytes += entry.nbytes
        return groups

    def snapshot(self, entries: Sequence[TensorEntry]) -> None:
        """Copy the entries' tensors to the CPU, and drop the caller's. Runs in a worker."""
        for entry in entries:
            copy = ops.empty_on_host((entry.nbytes,), torch.uint8)
            ops.advise_huge_pages([copy])
            whole = BlockPart(0, entry, 0, entry.nbytes, 0, b"")
            self.gather([whole], ops.memory_of(copy, 0, entry.nbytes))
            live = self._live[entry]
            _check_unchanged(live)
            shaped = copy.view(ops.torch_dtype(entry.dtype)).view(entry.shape)
            self._live[entry] = _LiveTensor(live.name, shaped, HOST, None)

    def gather(self, parts: Sequence[BlockPart], block: memoryview, /) -> None:
        """Copy the bytes of each part to its position in `block`. Runs in a worker."""
        torch_copies: dict[Device, list[tuple[torch.Tensor, int, memoryview]]] = {}
        for part in parts:
            entry, start = part.entry, part.start
            buffer = block[part.position : part.position + part.nbytes]
            live = self._live[entry]
            if live.device is None:
                gather.from_array(numpy.asarray(live.value), start, buffer)
                continue
            # The memory may be read by address, which is unsafe if the caller has resized it.
            is_same_size = live.value.shape == entry.shape and live.value.nbytes == entry.nbytes
            if not is_same_size or not ops.fits_its_storage(live.value):
                raise _changed_error(live.name)
            if live.device.is_host and ops.has_stored_layout(live.value):
                ops.memmove(address_of(buffer), live.value.data_ptr() + start, len(buffer))
            else:
                torch_copies.setdefault(live.device, []).append((live.value, start, buffer))
        for device, copies in torch_copies.items():
            gather.from_tensors(copies, device)

    def check_unchanged(self, placements: Sequence[Placement]) -> None:
        """Raise `SourceChangedError` if a tensor was written in place since the save began.

        The check is best effort: fused optimizers and writes through `.data` leave no trace.
        """
        for entry in [entry for _, entry in placements] or self._live:
            _check_unchanged(self._live[entry])


def _check_unchanged(live: _LiveTensor) -> None:
    if live.version is not None and live.version != _version_of(live.value):
        raise _changed_error(live.name)


def _changed_error(name: str) -> SourceChangedError:
    return SourceChangedError(f"tensor {name!r} was changed while it was being saved")


def _version_of(tensor: torch.Tensor) -> int | None:
    with suppress(RuntimeError):  # tensors created in inference mode have no version counter
        return int(tensor._version)  # torch has no public name for the counter
    return None


def _to_primitive(value: object, name: str) -> object:
    """Return `value` as exactly None, bool, int, float, bytes or str, or raise.

    An instance of a subclass, such as torch's version string, is converted to the base type.
    """
    if value is None or isinstance(value, bool):
        return value
    # The base type's methods are called directly, in case a subclass overrides them.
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


def _to_key(key: object, name: str) -> str | int:
    """Return a key of the mapping `name` as exactly str or int, or raise."""
    if isinstance(key, bool) or not isinstance(key, str | int):
        where = repr(name) if name else "the state"
        raise TypeError(f"{where} has the key {key!r}, which is not a string or an integer")
    if isinstance(key, str):
        return str(_to_primitive(key, name))
    if key.bit_length() > limits.KEY_BITS:
        raise ValueError(f"{name!r} has an integer key of over {limits.KEY_BITS} bits")
    return int(key)
