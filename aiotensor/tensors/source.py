"""Turns the caller's state into a tree of `TensorEntry` values, and supplies their bytes to a save.

Values that cannot be stored are noted while the tree is built, and one error gives all their flat
names.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

import numpy
import torch
from msgspec import Struct

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.memory import address_of
from aiotensor.core.threads import ThreadPool
from aiotensor.format import dtypes, limits, torchao, tree
from aiotensor.format.composite import Composite, holds_tensors
from aiotensor.format.encoding import Placement, list_refused
from aiotensor.format.manifest import Kind, Notes, TensorEntry, TorchaoPart, Tree
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.save.blocks import BlockPart
from aiotensor.tensors import frameworks, gather, live_memory, ops, quantized
from aiotensor.tensors.describe import describe
from aiotensor.tensors.devices import HOST, Device, DeviceCache
from aiotensor.tensors.options import CudaContext
from aiotensor.tensors.snapshot import PinnedCopy, copy_to_host
from aiotensor.tensors.state_limits import check_state_limits

# Tensors are snapshotted in groups of about this size, so that each is worth a job for a worker.
_SNAPSHOT_GROUP_NBYTES = 32 << 20
_BASIC_TYPES = {type(None), bool, int, float, str, bytes, list, tuple, dict, OrderedDict}


class _RefusedError(Exception):
    """A value cannot be stored. The arguments are the error class for the caller, and a message."""


class _LiveTensor(Struct, gc=False):
    """The tensor, NumPy value or `PinnedCopy` that holds the bytes of an entry."""

    name: str
    value: Any
    device: Device | None
    """None unless `value` is a tensor."""
    version: int | None
    """torch's count of in-place writes when the save began, or None if there is none to check."""
    address: int = 0
    """Where a torch tensor's elements were when the save began."""
    storage: object = None
    """Keeps the memory at `address` allocated, if the caller gives the tensor other `.data`."""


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
        self._gpus = cuda_context.gpus
        self._live: dict[TensorEntry, _LiveTensor] = {}
        self._paddle_tensors: dict[int, tuple[object, torch.Tensor]] = {}
        """Each Paddle tensor by id, with its torch view. Holding the tensor keeps its id unique."""
        self._entries_by_memory: dict[Hashable, TensorEntry] = {}
        self._refused: list[tuple[type[Exception], str]] = []
        self._open: set[int] = set()
        """The ids of the containers around the value that is being converted."""
        check_state_limits(state)
        self.tree = self._convert(state, "", 0)
        if self._refused:
            raise self._refused[0][0](list_refused([message for _, message in self._refused]))
        tree.check_names(self.tree)

    def _convert(self, node: object, name: str, depth: int) -> Tree:
        """Return the tree for `node`. If it cannot be stored, note why and return None."""
        try:
            return self._convert_value(node, name, depth)
        except _RefusedError as refusal:
            self._refused.append(refusal.args)
            return None

    def _convert_value(self, node: Any, name: str, depth: int) -> Tree:
        if frameworks.is_paddle(node):
            if id(node) not in self._paddle_tensors:  # convert once, so that tied tensors stay tied
                self._paddle_tensors[id(node)] = node, frameworks.to_torch(node)
            _, node = self._paddle_tensors[id(node)]
        if isinstance(node, torch.Tensor):
            return self._tensor_entry(node, name)
        if _is_numeric_array(node):
            return self._array_entry(node, name)
        described = None if type(node) in _BASIC_TYPES else describe(node)
        if not described and not isinstance(node, Mapping | list | tuple):
            return _to_primitive(node, name)
        if depth == limits.NESTING or id(node) in self._open:
            message = f"{name[:200]!r} contains itself or is nested over {limits.NESTING} deep"
            raise _RefusedError(ValueError, message)
        self._open.add(id(node))
        try:
            if described:
                return Composite.of(described[0], self._convert_items(described[1], name, depth))
            return self._convert_container(node, name, depth)
        finally:
            self._open.remove(id(node))

    def _convert_container(self, node: Any, name: str, depth: int) -> Tree:
        prefix = f"{name}." if depth else ""
        if not isinstance(node, Mapping):
            items = [self._convert(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        mapping = self._convert_items(node, name, depth)
        if isinstance(node, Counter):
            return Counter(mapping)
        if isinstance(node, OrderedDict):
            mapping = OrderedDict(mapping)
            if getattr(node, "_metadata", None) is not None:
                metadata = self._convert_metadata(vars(node)["_metadata"], prefix, depth)
                vars(mapping)["_metadata"] = metadata
        return mapping

    def _convert_items(self, node: Mapping[Any, Any], name: str, depth: int) -> dict[Any, Tree]:
        prefix = f"{name}." if depth else ""
        mapping: dict[Any, Tree] = {}
        for key, value in list(node.items()):
            try:
                if isinstance(node, Counter):
                    key = self._convert_counted(key, name, depth)
                else:
                    key = _to_key(key, name)
                    if quantized.is_quantized(value) and isinstance(key, str):
                        mapping |= self._part_entries(node, prefix, key)
                        continue
            except _RefusedError as refusal:
                self._refused.append(refusal.args)
                key = "?"
            mapping[key] = self._convert(value, f"{prefix}{key}", depth + 1)
        return mapping

    def _part_entries(self, node: Mapping[Any, Any], prefix: str, key: str) -> dict[str, Tree]:
        """Return the items that stand for the quantized weight `node[key]`."""
        name = prefix + key
        try:
            description, parts = quantized.take_apart(node[key], name)
        except TypeError as error:
            raise _RefusedError(TypeError, str(error)) from None
        entries = {}
        for part, tensor in parts.items():
            part_key = torchao.part_key(key, part)
            if part_key in node:
                raise _RefusedError(ValueError, f"{name!r} needs the name {part_key!r} for a part")
            notes = Notes(torchao=TorchaoPart(part, description))
            entries[part_key] = self._tensor_entry(tensor, prefix + part_key, notes)
        return entries

    def _convert_counted(self, key: object, name: str, depth: int) -> Tree:
        """Convert a key of a `Counter`. Like a set's member, it can be more than a dict's key."""
        if type(key) in (str, int):
            return _to_key(key, name)
        if isinstance(key, tuple) and not isinstance(key, torch.Size) and depth < limits.NESTING:
            return tuple(self._convert_counted(item, name, depth + 1) for item in key)
        # As an entry, a NumPy scalar would be a tensor, which a key cannot hold.
        if isinstance(key, numpy.generic) and (described := describe(key)):
            return Composite.of(*described)
        converted = self._convert_value(key, name, depth + 1)
        if holds_tensors(converted) or isinstance(converted, dict | list):
            raise _RefusedError(TypeError, f"{name!r} has a key that is not plain data")
        return converted

    def _convert_metadata(self, metadata: object, prefix: str, depth: int) -> Tree:
        """Convert the `_metadata` attribute of a state dict, where torch keeps module versions."""
        converted = self._convert(metadata, f"{prefix}_metadata", depth + 1)
        if holds_tensors(converted) or not isinstance(converted, dict):
            name = f"{prefix}_metadata"
            raise _RefusedError(TypeError, f"{name!r} must be a dict without tensors")
        return converted

    def _tensor_entry(
        self, tensor: torch.Tensor, name: str, notes: Notes | None = None
    ) -> TensorEntry:
        if problem := ops.why_unsupported(tensor):
            if quantized.is_quantized(tensor):
                problem = "a quantized weight that is not under a string key of a dict"
            raise _RefusedError(TypeError, f"{name!r} is {problem}, which cannot be stored")
        dtype, shape = ops.dtype_name(tensor.dtype), tuple(tensor.shape)
        identity: Hashable = ops.memory_identity(tensor)
        if notes:
            identity = identity, notes
        if identity not in self._entries_by_memory:
            is_meta = tensor.is_meta and tensor.numel() > 0
            entry = TensorEntry(dtype, shape, tensor.nbytes, is_meta=is_meta, notes=notes)
            self._entries_by_memory[identity] = entry
            device = self._devices.device_of(tensor)
            if device.allocator is not allocate_pageable:  # one GPU tensor pins all staging buffers
                self.allocator = device.allocator
            self._live[entry] = _LiveTensor(
                name,
                tensor,
                device,
                _version_of(tensor),
                tensor.data_ptr(),
                tensor.untyped_storage(),
            )
        return self._entries_by_memory[identity]

    def _array_entry(self, value: Any, name: str) -> TensorEntry:
        if id(value) not in self._entries_by_memory:
            kind: Kind = self._array_kind if isinstance(value, numpy.ndarray) else "npscalar"
            entry = TensorEntry(value.dtype.name, value.shape, value.nbytes, kind=kind)
            self._entries_by_memory[id(value)] = entry
            self._live[entry] = _LiveTensor(name, value, None, None)
        return self._entries_by_memory[id(value)]

    # Every tensor is in memory from the start, so the next two methods have nothing to do.

    def reading_pass(self, placements: Sequence[Placement]) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def release(self, parts: Sequence[BlockPart]) -> None:
        pass

    async def wait_ready(self, count: int) -> None:
        """Wait, once, for the kernels that may still be computing the tensors."""
        for gpu in list(self._gpus.values()):
            if not gpu.has_caught_up:
                await gpu.catch_up()

    async def snapshot_gpus(self, workers: ThreadPool) -> None:
        """Copy the GPU tensors to pinned memory, and drop them. Call it before `snapshot`."""
        await self.wait_ready(len(self._live))
        for gpu in list(self._gpus.values()):
            tensors = await workers.run(self._tensors_on, gpu)
            copies = await copy_to_host(list(tensors.values()), gpu, workers)
            await workers.run(self._keep_copies, list(tensors), copies)
        self.allocator = allocate_pageable

    def _tensors_on(self, device: Device) -> dict[TensorEntry, torch.Tensor]:
        entries = [entry for entry, live in self._live.items() if live.device is device]
        for entry in entries:
            _check_memory(self._live[entry], entry)
        return {entry: self._live[entry].value for entry in entries}

    def _keep_copies(self, entries: list[TensorEntry], copies: list[PinnedCopy]) -> None:
        for entry, copy in zip(entries, copies, strict=True):
            live = self._live[entry]
            _check_memory(live, entry)
            _check_unchanged(live)
            self._live[entry] = _LiveTensor(live.name, copy, None, None)

    def snapshot_groups(self) -> list[list[TensorEntry]]:
        """Divide the entries into groups, each for one call of `snapshot`."""
        groups: list[list[TensorEntry]] = []
        group_nbytes = 0
        for entry, live in self._live.items():
            if isinstance(live.value, PinnedCopy):
                continue
            if not groups or group_nbytes >= _SNAPSHOT_GROUP_NBYTES:
                groups.append([])
                group_nbytes = 0
            groups[-1].append(entry)
            group_nbytes += entry.stored_nbytes
        return groups

    def snapshot(self, entries: Sequence[TensorEntry]) -> None:
        """Copy the entries' tensors to the CPU, and drop the caller's. Runs in a worker."""
        for entry in entries:
            if not entry.stored_nbytes:  # nothing to copy, and a later write to it is no change
                self._live[entry] = _LiveTensor(self._live[entry].name, None, None, None)
                continue
            copy = ops.empty_on_host((entry.nbytes,), torch.uint8)
            ops.advise_huge_pages([copy])
            whole = BlockPart(0, entry, 0, entry.nbytes, 0, b"")
            self.gather([whole], ops.memory_of(copy, 0, entry.nbytes))
            live = self._live[entry]
            _check_unchanged(live)
            shaped = copy.view(ops.torch_dtype(entry.dtype)).view(entry.shape)
            self._live[entry] = _LiveTensor(live.name, shaped, HOST, None, shaped.data_ptr())

    def gather(self, parts: Sequence[BlockPart], block: memoryview, /) -> None:
        """Copy the bytes of each part to its position in `block`. Runs in a worker."""
        torch_copies: dict[Device, list[tuple[torch.Tensor, int, memoryview]]] = {}
        for part in parts:
            entry, start = part.entry, part.start
            buffer = block[part.position : part.position + part.nbytes]
            live = self._live[entry]
            if isinstance(live.value, PinnedCopy):
                live.value.read_into(buffer, start)
                continue
            if live.device is None:
                gather.from_array(numpy.asarray(live.value), start, buffer)
                continue
            _check_memory(live, entry)
            if live.device.is_host and ops.has_stored_layout(live.value):
                live_memory.read(live.name, live.value, start, address_of(buffer), len(buffer))
            else:
                torch_copies.setdefault(live.device, []).append((live.value, start, buffer))
        for device, copies in torch_copies.items():
            gather.from_tensors(copies, device)
        for part in parts:  # the memory may have been freed during the copy
            if (live := self._live[part.entry]).device is not None:
                _check_memory(live, part.entry)

    def check_unchanged(self, placements: Sequence[Placement]) -> None:
        """Raise `SourceChangedError` if a tensor was written in place since the save began.

        The check is best effort: fused optimizers and writes through `.data` leave no trace.
        """
        for entry in [entry for _, entry in placements] or self._live:
            _check_unchanged(self._live[entry])


def _is_numeric_array(value: object) -> bool:
    """Return True for a NumPy array or scalar that can be stored like a tensor."""
    return (
        isinstance(value, numpy.ndarray | numpy.number | numpy.bool_)
        and value.dtype.name in dtypes.NUMPY
        and not isinstance(value, numpy.ma.MaskedArray)
    )


def _check_memory(live: _LiveTensor, entry: TensorEntry) -> None:
    """Raise if the caller has resized, freed or moved the tensor, which is read by address."""
    tensor = live.value
    is_same_size = tensor.shape == entry.shape and tensor.nbytes == entry.nbytes
    if not is_same_size or tensor.data_ptr() != live.address or not ops.fits_its_storage(tensor):
        raise _changed_error(live.name)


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
            raise _RefusedError(
                ValueError, f"{name!r} has text that is not valid Unicode"
            ) from None
    advice = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
    where = repr(name) if name else "the state"
    kind = type(value).__name__ + (f" of {value.dtype}" if isinstance(value, numpy.ndarray) else "")
    raise _RefusedError(TypeError, f"{where} is of type {kind}, which cannot be stored{advice}")


def _to_key(key: object, name: str) -> str | int:
    """Return a key of the mapping `name` as exactly str or int, or raise."""
    if isinstance(key, numpy.integer) and not isinstance(key, numpy.timedelta64):
        return int(key)
    if isinstance(key, bool) or not isinstance(key, str | int):
        where = repr(name) if name else "the state"
        message = f"{where} has the key {key!r:.200}, which is not a string or an integer"
        raise _RefusedError(TypeError, message)
    if isinstance(key, str):
        return str(_to_primitive(key, f"{name}.{key}" if name else key))
    if key.bit_length() > limits.KEY_BITS:
        message = f"{name!r} has an integer key of over {limits.KEY_BITS} bits"
        raise _RefusedError(ValueError, message)
    return int(key)
