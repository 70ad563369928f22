"""Supplies the bytes of the caller's tensors to a save, and notices if they change meanwhile."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

import numpy
import torch
from msgspec import Struct

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.memory import address_of
from aiotensor.core.threads import ThreadPool
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import Kind, Notes, TensorEntry
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.save.blocks import BlockPart
from aiotensor.tensors import gather, live_memory, ops
from aiotensor.tensors.devices import HOST, Device, DeviceCache
from aiotensor.tensors.options import CudaContext
from aiotensor.tensors.snapshot import PinnedCopy, copy_to_host
from aiotensor.tensors.state_tree import StateConverter

# Tensors are snapshotted in groups of about this size, so that each is worth a job for a worker.
_SNAPSHOT_GROUP_NBYTES = 32 << 20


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
        self._entries_by_memory: dict[Hashable, TensorEntry] = {}
        self.tree = StateConverter(self._tensor_entry, self._array_entry).tree_of(state)

    def _tensor_entry(self, tensor: torch.Tensor, name: str, notes: Notes | None) -> TensorEntry:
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
