"""Applies a delta to the tensors of a live module, for `load_into` and `update_model`.

`pipeline.load.patch` has checked that each patch gives the delta's result. A patch adds to the
values that are there, so it must be applied once, and to the very bytes that were checked.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise

import torch

from aiotensor.core.errors import SourceChangedError
from aiotensor.core.memory import address_of
from aiotensor.format import codec
from aiotensor.format.checksums import XXH3
from aiotensor.format.manifest import Encoding
from aiotensor.modules import dtensor
from aiotensor.modules.matching import TensorPair
from aiotensor.modules.slots import Slot
from aiotensor.pipeline.load.patch import Patch
from aiotensor.tensors import devices, gather, live_memory, ops
from aiotensor.tensors.options import CudaContext


class ModulePatches:
    """The tensors that a delta may be able to patch. Every method blocks.

    `pairs` has one pair for each slot. The slots in `excluded` are loaded in some other way, so
    neither they nor the slots that overlap them are patched.
    """

    def __init__(
        self, pairs: Sequence[TensorPair], excluded: set[Slot], cuda_context: CudaContext
    ) -> None:
        self._devices = devices.DeviceCache(cuda_context)
        self._slots: dict[Patch, Slot] = {}
        self._states: dict[Slot, object] = {}
        """What each tensor was when its bytes were first read."""
        self.slots: set[Slot] = set()
        """The slots that `apply` changes, once `keep` has been called."""
        excluded = excluded | _sharing_memory(excluded.union(pair.slot for pair in pairs))
        for pair in pairs:
            if pair.slot not in excluded and _holds_stored_bytes(pair):
                patch = Patch(pair.name, pair.entry.extent, partial(self._read_into, pair))
                self._slots[patch] = pair.slot
                self._states[pair.slot] = _state_of(pair.slot)
                self._devices.device_of(pair.slot.tensor)

    @property
    def patches(self) -> list[Patch]:
        return list(self._slots)

    def keep(self, patches: Iterable[Patch]) -> None:
        """Forget all patches but these, which have passed their checks."""
        self._slots = {patch: self._slots[patch] for patch in patches}
        self.slots = set(self._slots.values())

    def _read_into(self, pair: TensorPair, buffer: memoryview, start: int) -> None:
        tensor = pair.slot.tensor
        self._check_state(pair.slot)
        if (device := self._devices.device_of(tensor)).is_host:
            live_memory.read(pair.name, tensor, start, address_of(buffer), len(buffer))
        else:
            gather.from_tensors([gather.Copy(tensor, start, buffer)], device)

    def _check_state(self, slot: Slot) -> None:
        ops.check_storage(slot.names[0], slot.tensor)
        if _state_of(slot) != self._states[slot]:
            raise _changed_error(slot)

    def check_unchanged(self) -> None:
        """Raise if a tensor has changed since its patch was checked. Call it under the lock."""
        # The bytes are compared, because torch does not count writes through `.data` or NumPy.
        for patch, slot in self._slots.items():
            self._check_state(slot)
            is_host = self._devices.device_of(slot.tensor).is_host
            for chunk, start, stop in patch.chunks():
                if is_host:
                    data = ops.memory_of(slot.tensor, start, stop - start)
                else:
                    patch.read_into(data := memoryview(bytearray(stop - start)), start)
                if XXH3.digest(data) != patch.seen[chunk]:
                    raise _changed_error(slot)

    def apply(self) -> None:
        for patch, slot in self._slots.items():
            if (device := self._devices.device_of(slot.tensor)).is_host:
                _apply_on_host(patch, slot.tensor)
            else:
                device.compute(partial(_apply_on_device, patch, slot.tensor))
            ops.bump_version(slot.tensor)


def _apply_on_host(patch: Patch, tensor: torch.Tensor) -> None:
    """This avoids torch, because even its views release the GIL, and then have to wait for it."""
    assert patch.reader
    for chunk, start, stop in patch.chunks():
        memory = ops.memory_of(tensor, start, stop - start)
        if chunk in patch.decoded and not _starts_whole(patch, chunk):
            for changes in patch.decoded[chunk]:
                changes.apply_to(memory)
        else:
            patch.reader.decode(patch.layers[chunk], patch.buffer, memory, patch.name)


def _apply_on_device(patch: Patch, tensor: torch.Tensor) -> None:
    assert patch.reader
    memory = ops.as_bytes(ops.writable_alias(tensor))
    for (chunk, start, stop), layers in zip(patch.chunks(), patch.layers, strict=True):
        if _starts_whole(patch, chunk):
            whole = memoryview(bytearray(stop - start))
            patch.reader.decode(layers, patch.buffer, whole, patch.name)
            memory[start:stop].copy_(ops.from_buffer(whole))
            continue
        for positions, amounts in patch.decoded.get(chunk) or (
            codec.decode_changes(
                patch.reader.content(layer, patch.buffer),
                (stop - start) // layer.width,
                layer.width,
            )
            for layer in layers
        ):
            addends = ops.as_bits(torch.from_numpy(amounts)).to(tensor.device)
            index = torch.from_numpy(positions).to(tensor.device)
            memory[start:stop].view(addends.dtype).scatter_add_(0, index, addends)


def _starts_whole(patch: Patch, chunk: int) -> bool:
    """Return whether the first layer replaces the chunk, instead of changing it."""
    return any(layer.encoding != Encoding.CHANGES for layer in patch.layers[chunk][:1])


def _holds_stored_bytes(pair: TensorPair) -> bool:
    """Return whether the slot's memory has the layout of a stored tensor that has a base."""
    tensor, entry, coding = pair.slot.tensor, pair.entry, pair.entry.extent.coding
    return (
        coding is not None
        and coding.origin is not None
        and pair.ranges is None
        and not (tensor.is_meta or dtensor.is_dtensor(tensor))
        and (pair.module_dtype, tuple(tensor.shape)) == (entry.dtype, entry.shape)
        and ops.has_stored_layout(tensor)
    )


def _sharing_memory(slots: set[Slot]) -> set[Slot]:
    """Return the slots that overlap another one, whose bytes would be patched twice."""
    spans = []
    for slot in slots:
        tensor = dtensor.local_tensor(slot.tensor)
        if tensor.numel() and not tensor.is_meta:
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = tensor.data_ptr()
            spans.append((start, start + (last + 1) * tensor.element_size(), slot))
    spans.sort(key=lambda span: span[:2])
    shared, end = set(), 0
    for (_, stop, slot), (next_start, _, next_slot) in pairwise(spans):
        if next_start < (end := max(end, stop)):
            shared |= {slot, next_slot}
    return shared


def _state_of(slot: Slot) -> object:
    tensor = slot.tensor
    layout = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return layout, [id(current) for current in slot.current_tensors()]


def _changed_error(slot: Slot) -> SourceChangedError:
    return SourceChangedError(
        f"the module's {slot.names[0]!r} was changed while its patch was being prepared; load again"
    )
