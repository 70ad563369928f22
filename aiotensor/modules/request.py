"""The base of the read requests that fill a module or compare one with a checkpoint."""

import dataclasses
from typing import Any

import torch

from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.modules import dtensor
from aiotensor.modules.matching import ModuleMatch, TensorPair
from aiotensor.modules.mismatches import raise_mismatches
from aiotensor.pipeline.selection import SelectedTensors
from aiotensor.tensors import devices, ops, quantized
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.request import TensorRequest


class ModuleRequest(TensorRequest):
    """A read request for the values of a match.

    The constructor raises `MismatchError` if the checkpoint does not fit, before any tensor is
    read. A subclass adds plain tensors with `_read_into_new_tensor`, and gets each in `_on_loaded`
    as it arrives. It adds other values with `_read_values`, and takes them after the transfer.
    """

    def __init__(
        self, tensor_options: TensorOptions, matched: ModuleMatch, *, strict: bool
    ) -> None:
        # The subclass chooses each dtype from the module, so the base class must not cast.
        super().__init__(dataclasses.replace(tensor_options, dtype=None))
        self.matched = matched
        self._devices = devices.DeviceCache(tensor_options.cuda_context)
        self._pairs: dict[str, TensorPair] = {}
        self._pending_values: dict[str, Tree] = {}
        """The values that `_read_values` added, with a `Target` in place of each tensor."""
        self._received: dict[str, torch.Tensor] = {}
        """The complete tensors among those values, after `transform`."""
        matched.check(strict, self._apply_transform if self._transform else None)
        self.set_consumer(self._consume_tensor)

    def _read_into_new_tensor(self, pair: TensorPair, device: devices.Device, dtype: str) -> None:
        self._pairs[pair.name] = pair
        shard_ranges = dtensor.local_ranges(pair.name, pair.slot.tensor, pair.ranges)
        # A transform must see the whole tensor, so this rank's shard is cut out after it.
        ranges = pair.ranges if self._transform else shard_ranges
        self.add_tensor(pair.name, pair.entry, ranges, device=device, dtype=dtype, is_shared=False)

    def _read_values(self, tensors: SelectedTensors, values: dict[str, Tree]) -> None:
        """Read to the CPU, in the stored dtypes. `transform` applies only to `tensors`."""
        found = self.matched.found
        for name, (entry, ranges) in tensors.items():
            wants_tensor = name in found.slots or isinstance(found.derived.get(name), torch.Tensor)
            self._pending_values[name] = self.add_tensor(
                name,
                entry,
                ranges,
                in_tree=not wants_tensor,
                device=devices.HOST,
                dtype=entry.dtype,
                is_shared=False,
            )
        for name, value in values.items():
            [self._pending_values[name]] = tree.replace_leaves(
                {name: value}, TensorEntry, self.add_unconverted
            ).values()

    def _take_value(self, name: str) -> Any:
        """Return a value that `_read_values` added. The transfer must be complete."""
        pending = self._pending_values.pop(name)
        if name in self._received:
            return self._received.pop(name)
        value = self.resolve({name: pending})[name]
        if slot := self.matched.found.slots.get(name):
            quantized.conform(value, slot.tensor)
        return value

    def _consume_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if name in self._pending_values:
            self._received[name] = tensor
            return
        pair = self._pairs[name]
        if self._transform:
            raise_mismatches([pair.mismatch(tensor.shape, ops.dtype_name(tensor.dtype))])
            tensor = tensor.detach()
        if pair.is_boxed_scalar(tensor.shape):
            tensor = tensor.reshape(())
        if self._transform:
            tensor = dtensor.take_local_shard(name, pair.slot.tensor, tensor)
        self._on_loaded(pair, tensor)

    def _on_loaded(self, pair: TensorPair, tensor: torch.Tensor) -> None:
        """Use a loaded tensor, which has the shape of this rank's shard. Runs in a worker."""
        raise NotImplementedError

    def drop_tensors(self) -> None:
        super().drop_tensors()
        self._received.clear()
