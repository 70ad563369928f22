"""Supplies the bytes of the caller's tensors to a save, and notices if they change meanwhile."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any, TypeAlias

import numpy
import torch
from msgspec import Struct

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.memory import address_of
from aiotensor.core.tasks import run_all
from aiotensor.core.threads import ThreadPool
from aiotensor.format import tree
from aiotensor.format.dtypes import ITEMSIZE
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import Kind, Notes, TensorEntry
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.save.blocks import BlockPart
from aiotensor.tensors import gather, live_memory, ops
from aiotensor.tensors.casting import DtypeRule
from aiotensor.tensors.devices import HOST, Device, DeviceCache
from aiotensor.tensors.options import CudaContext
from aiotensor.tensors.snapshot import SlabCopy, reserve
from aiotensor.tensors.state_tree import StateConverter

SnapshotMemory: TypeAlias = dict[Allocator, list[memoryview]]
"""The slabs of one snapshot. Start with an empty dict, and pass it again to reuse them."""


class _LiveTensor(Struct, gc=False):
    """The tensor, NumPy value or `SlabCopy` that holds the bytes of an entry."""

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
    nbytes: int = 0
    """A torch tensor's own size when the save began, which is not the entry's if it is cast."""
    cast: torch.dtype | None = None
    """The dtype to store a torch tensor in, if that is not its own."""


class StateSource:
    """The pipeline's `TensorSource` for state that is already in memory. Create it in a worker.

    The source refers to the caller's tensors and does not copy them, unless `snapshot` is called.
    Tied tensors become one entry. With `arrays_are_tensors`, NumPy arrays are stored as tensors;
    otherwise they are marked to load as arrays again. `dtype` is the option of that name. A cast is
    made block by block, so it needs no second copy of a tensor.
    """

    def __init__(
        self,
        state: object,
        cuda_context: CudaContext,
        *,
        arrays_are_tensors: bool = False,
        dtype: object = None,
    ) -> None:
        if arrays_are_tensors and dtype is not None:
            raise ValueError(
                "dtype casts only torch tensors, so it cannot go with framework='numpy'"
            )
        self._dtype_rule = None if dtype is None else DtypeRule(dtype)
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
        cast, nbytes = None, tensor.nbytes
        if self._dtype_rule:
            stored = self._dtype_rule.dtype_for(
                name, TensorEntry(dtype, shape, nbytes, notes=notes)
            )
            if stored != dtype:
                dtype, cast = stored, ops.torch_dtype(stored)
                identity, nbytes = (identity, dtype), tensor.numel() * ITEMSIZE[dtype]
        if identity not in self._entries_by_memory:
            is_meta = tensor.is_meta and tensor.numel() > 0
            entry = TensorEntry(dtype, shape, nbytes, is_meta=is_meta, notes=notes)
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
                tensor.nbytes,
                cast,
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

    async def snapshot(self, memory: SnapshotMemory, workers: ThreadPool) -> None:
        """Copy the tensors to `memory`, and drop the caller's. GPU tensors go to pinned memory."""
        await self.wait_ready(len(self._live))
        for allocator, entries in (await workers.run(self._entries_by_allocator)).items():
            slabs = memory.setdefault(allocator, [])
            sizes = (entry.stored_nbytes for entry in entries)
            copies = await reserve(sizes, slabs, allocator, workers)
            parts = await workers.run(_parts_by_slab, entries, copies)
            if allocator is allocate_pageable:
                await run_all(workers.run(self.gather, parts[n], slabs[n]) for n in parts)
            else:  # all copies from one GPU are queued together, and waited for once
                await workers.run(self._gather_all, [(parts[n], slabs[n]) for n in parts])
            await workers.run(self._keep_copies, entries, copies)
        self.allocator = allocate_pageable

    def snapshot_readers(self) -> dict[str, Callable[[memoryview, int], None]]:
        """Return a function that reads each tensor of the snapshot, by flat name."""
        entries = ((n, leaf) for n, leaf in tree.leaves(self.tree) if isinstance(leaf, TensorEntry))
        return {name: self._live[entry].value.read_into for name, entry in entries}

    def _entries_by_allocator(self) -> dict[Allocator, list[TensorEntry]]:
        groups: dict[Allocator, list[TensorEntry]] = {}
        for entry, live in self._live.items():
            groups.setdefault((live.device or HOST).allocator, []).append(entry)
        return groups

    def _keep_copies(self, entries: list[TensorEntry], copies: list[SlabCopy]) -> None:
        for entry, copy in zip(entries, copies, strict=True):
            live = self._live[entry]
            if entry.stored_nbytes:  # otherwise a write to it is no change
                _check_unchanged(live)
            self._live[entry] = _LiveTensor(live.name, copy, None, None)

    def gather(self, parts: Sequence[BlockPart], block: memoryview, /) -> None:
        """Copy the bytes of each part to its position in `block`. Runs in a worker."""
        self._gather_all([(parts, block)])

    def _gather_all(self, blocks: Sequence[tuple[Sequence[BlockPart], memoryview]]) -> None:
        torch_copies: dict[Device, list[gather.Copy]] = {}
        for parts, block in blocks:
            for part in parts:
                live, start = self._live[part.entry], part.start
                buffer = block[part.position : part.position + part.nbytes]
                if isinstance(live.value, SlabCopy):
                    live.value.read_into(buffer, start)
                    continue
                if live.device is None:
                    gather.from_array(numpy.asarray(live.value), start, buffer)
                    continue
                _check_memory(live, part.entry)
                if live.device.is_host and not live.cast and ops.has_stored_layout(live.value):
                    live_memory.read(live.name, live.value, start, address_of(buffer), len(buffer))
                else:
                    copy = gather.Copy(live.value, start, buffer, live.cast)
                    torch_copies.setdefault(live.device, []).append(copy)
        for device, copies in torch_copies.items():
            gather.from_tensors(copies, device)
        for parts, _ in blocks:  # the memory may have been freed during the copy
            for part in parts:
                if (live := self._live[part.entry]).device is not None:
                    _check_memory(live, part.entry)

    def check_unchanged(self, placements: Sequence[Placement]) -> None:
        """Raise `SourceChangedError` if a tensor was written in place since the save began.

        The check is best effort: fused optimizers and writes through `.data` leave no trace.
        """
        for entry in [entry for _, entry in placements] or self._live:
            _check_unchanged(self._live[entry])


def _parts_by_slab(
    entries: list[TensorEntry], copies: list[SlabCopy]
) -> dict[int, list[BlockPart]]:
    parts: dict[int, list[BlockPart]] = {}
    for entry, copy in zip(entries, copies, strict=True):
        for start, nbytes, number, position in copy.locate(0, entry.stored_nbytes):
            parts.setdefault(number, []).append(BlockPart(0, entry, start, nbytes, position, b""))
    return parts


def _check_memory(live: _LiveTensor, entry: TensorEntry) -> None:
    """Raise if the caller has resized, freed or moved the tensor, which is read by address."""
    tensor = live.value
    is_same_size = tensor.shape == entry.shape and tensor.nbytes == live.nbytes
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
