"""Puts the tensors of a checkpoint into a module, for `load_into`.

Each tensor of the module is filled in one of four ways:

- Usually the pipeline writes straight into the tensor's memory.
- With a `transform`, the stored tensor is read into a temporary, transformed, and copied in.
- With `atomic`, the stored tensor is staged on the CPU, and copied in at the commit.
- A tensor on the meta device has no memory, so a new tensor replaces it at the commit.
"""

import dataclasses
import logging
from functools import partial

import torch
from torch import nn

from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.modules import dtensor
from aiotensor.modules.matching import ModuleMatch, TensorPair, raise_mismatches
from aiotensor.modules.slots import Slot, reject_load_hooks, run_post_hooks
from aiotensor.pipeline.load.request import Target
from aiotensor.tensors import devices, ops
from aiotensor.tensors.casting import DtypeRule
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.request import TensorRequest

_log = logging.getLogger("aiotensor")


class ModuleRequest(TensorRequest):
    """The base of the read requests that fill or compare a module.

    The constructor raises `MismatchError` if the checkpoint does not fit, before any tensor is
    read. A subclass adds its tensors with `_read_into_new_tensor`, and gets them in `_on_loaded`.
    """

    def __init__(
        self, tensor_options: TensorOptions, matched: ModuleMatch, *, strict: bool
    ) -> None:
        # The subclass chooses each dtype from the module, so the base class must not cast.
        super().__init__(dataclasses.replace(tensor_options, dtype=None))
        self.matched = matched
        self._pairs = {pair.name: pair for pair in matched.pairs}
        matched.check(strict, self._apply_transform if self._transform else None)
        self.set_consumer(self._consume_tensor)

    def _read_into_new_tensor(self, pair: TensorPair, device: devices.Device, dtype: str) -> None:
        shard_ranges = dtensor.local_ranges(pair.name, pair.slot.tensor, pair.ranges)
        # A transform must see the whole tensor, so this rank's shard is cut out after it.
        ranges = pair.ranges if self._transform else shard_ranges
        self.add_tensor(pair.name, pair.entry, ranges, device=device, dtype=dtype, is_shared=False)

    def _consume_tensor(self, name: str, tensor: torch.Tensor) -> None:
        pair = self._pairs[name]
        if self._transform:
            raise_mismatches([pair.mismatch(tensor.shape, ops.dtype_name(tensor.dtype))])
            tensor = dtensor.take_local_shard(name, pair.slot.tensor, tensor.detach())
        self._on_loaded(pair, tensor)

    def _on_loaded(self, pair: TensorPair, tensor: torch.Tensor) -> None:
        """Use a loaded tensor, which has the shape of this rank's shard. Runs in a worker."""
        raise NotImplementedError


class FillRequest(ModuleRequest):
    """The read request of `load_into`.

    After the transfer, call `prepare_commit` and then `commit`, both off the event loop. Call
    `drop_tensors` at the end, even after an error.
    """

    def __init__(
        self, tensor_options: TensorOptions, matched: ModuleMatch, *, strict: bool, atomic: bool
    ) -> None:
        reject_load_hooks(matched.module)
        super().__init__(tensor_options, matched, strict=strict)
        if self.device.is_meta:
            raise ValueError("load_into makes meta tensors real, so its device cannot be meta")
        self._atomic = atomic
        self._devices = devices.DeviceCache(tensor_options.cuda_context)
        self._meta_dtype_rule = DtypeRule(tensor_options.dtype)
        self._in_place: dict[Target, TensorPair] = {}
        """The targets that are the module's own memory."""
        self._staged: dict[Slot, torch.Tensor] = {}
        """The values that the commit copies into existing tensors."""
        self._replacements: dict[Slot, torch.Tensor] = {}
        """The tensors that the commit sets as attributes, in place of the existing tensors."""
        self._written: set[Slot] = set()
        """The slots that this class has changed, as opposed to the pipeline."""
        for pair in matched.pairs:
            self._add_pair(pair)
        self._extra_state = [
            (owner, tree.replace_leaves(value, TensorEntry, self.add_unconverted))
            for owner, value in matched.extra_state.values()
        ]

    def _add_pair(self, pair: TensorPair) -> None:
        local = dtensor.local_tensor(pair.slot.tensor)
        device = self.device if local.is_meta else self._devices.device_of(local)
        if self._atomic:
            self._read_into_new_tensor(pair, devices.HOST, self._final_dtype(pair))
        elif local.is_meta or self._transform:
            self._read_into_new_tensor(pair, device, self._final_dtype(pair))
        else:
            ranges = dtensor.local_ranges(pair.name, pair.slot.tensor, pair.ranges)
            target = self.add_user_tensor(pair.name, pair.entry, ranges, local, device)
            self._in_place[target] = pair

    def _final_dtype(self, pair: TensorPair) -> str:
        """A real tensor keeps its dtype. The `dtype` option applies only to meta tensors."""
        tensor = pair.slot.tensor
        if not tensor.is_meta:
            return pair.module_dtype
        nbytes = tensor.numel() * tensor.element_size()
        info = TensorInfo(pair.module_dtype, tuple(tensor.shape), nbytes)
        return self._meta_dtype_rule.dtype_for(pair.name, info)

    def _on_loaded(self, pair: TensorPair, tensor: torch.Tensor) -> None:
        if pair.slot.tensor.is_meta:
            dtype = ops.torch_dtype(self._final_dtype(pair))
            with single_threaded():
                self._replacements[pair.slot] = _compact(tensor.to(dtype))
        elif self._atomic:
            self._staged[pair.slot] = tensor
        else:
            with single_threaded():
                self._write(pair.slot, tensor)

    def _write(self, slot: Slot, tensor: torch.Tensor) -> None:
        self._written.add(slot)
        ops.copy(ops.writable_alias(dtensor.local_tensor(slot.tensor)), tensor)

    def prepare_commit(self) -> None:
        """Do all the work that can run out of memory, so that `commit` cannot."""
        if self._replacements and not self.device.is_host:
            # `empty_weights` leaves buffers on the CPU. They must follow the parameters.
            for slot in self.matched.slots:
                if slot.tensor.device.type == "cpu" and not isinstance(slot.tensor, nn.Parameter):
                    value = self._staged.pop(slot, slot.tensor)
                    self._replacements[slot] = value.to(slot.tensor.dtype)
            self.device.compute(self._move_replacements_to_device)
        for slot, tensor in self._replacements.items():
            self._replacements[slot] = _wrap_like(slot.tensor, tensor)

    def _move_replacements_to_device(self) -> None:
        for slot, tensor in self._replacements.items():
            if self._devices.device_of(tensor).is_host:
                moved = self.device.empty(tuple(tensor.shape), tensor.dtype)
                self._replacements[slot] = moved
                ops.copy(moved, tensor)

    def commit(self) -> None:
        """Put the staged tensors, replacements and extra state in the module, and run its hooks.

        The commit runs on one thread while the module is unusable, so torch may use every core.
        """
        for slot, tensor in self._staged.items():
            device = self._devices.device_of(dtensor.local_tensor(slot.tensor))
            device.run_copies(partial(self._write, slot, tensor))
        for slot, tensor in self._replacements.items():
            self._written.add(slot)
            for owner, attribute in slot.owners:
                setattr(owner, attribute, tensor)
        for owner, value in self._extra_state:
            owner.set_extra_state(tree.replace_leaves(value, Target, self._leaf_result))
        self._bump_versions()
        matched = self.matched
        run_post_hooks(matched.module, matched.missing, matched.unexpected)
        if matched.still_meta:
            _log.warning("buffers that are still on the meta device: %r", matched.still_meta)

    def _changed_slots(self) -> set[Slot]:
        touched = {pair.slot for target, pair in self._in_place.items() if target.is_touched}
        return self._written | touched

    def _bump_versions(self) -> None:
        for slot in self._changed_slots():
            ops.bump_version(slot.tensor)

    def changed_names(self) -> list[str]:
        """Return the names of the module's tensors that have been written so far, even in part."""
        slots = self._changed_slots()
        return [name for slot in self.matched.slots if slot in slots for name in slot.names]

    def drop_tensors(self) -> None:
        self._bump_versions()  # a load that failed may have written to the module too
        super().drop_tensors()
        self._staged.clear()
        self._replacements.clear()


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as a contiguous tensor that keeps no larger storage alive."""
    if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _wrap_like(old: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Wrap `local` so that it can replace `old` in a module.

    The result is a `DTensor` or a parameter if `old` is. Unless `old` is a `DTensor`, its Python
    attributes and its parameter subclass carry over too.
    """
    new = dtensor.distribute_like(old, local)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
        if not dtensor.is_dtensor(old):
            new.__class__ = type(old)
    if not dtensor.is_dtensor(old):
        vars(new).update(vars(old))
    return new
