"""Putting a checkpoint's tensors into a module."""

import dataclasses
import logging
from functools import partial

import torch
from torch import nn

from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.modules import dtensor
from aiotensor.modules.matching import Match, Pair, raise_any
from aiotensor.modules.slots import Slot, refuse_load_hooks, run_post_hooks
from aiotensor.pipeline.load.request import Target
from aiotensor.tensors import devices, ops
from aiotensor.tensors.casting import DtypeRule
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.request import TensorRequest

_log = logging.getLogger("aiotensor")


class ModuleRequest(TensorRequest):
    """Reads the tensors of a match, and gives each to `_receive` in the module's own shape."""

    def __init__(self, tensor_options: TensorOptions, matched: Match, *, strict: bool) -> None:
        super().__init__(dataclasses.replace(tensor_options, dtype=None))
        self.matched = matched
        self._pairs = {pair.name: pair for pair in matched.pairs}
        matched.check(strict, self.transformed if self._transform else None)
        self.set_consumer(self._consume_one)

    def _want_apart(self, pair: Pair, device: devices.Device, dtype: str) -> None:
        # A transform is about the whole tensor, so a rank's share is taken only after it.
        share = dtensor.local_ranges(pair.name, pair.slot.tensor, pair.ranges)
        ranges = pair.ranges if self._transform else share
        self.add_tensor(pair.name, pair.entry, ranges, device=device, dtype=dtype, is_shared=False)

    def _consume_one(self, name: str, tensor: torch.Tensor) -> None:
        pair = self._pairs[name]
        if self._transform:
            raise_any([pair.misfit(tensor.shape, ops.dtype_name(tensor.dtype))])
            tensor = dtensor.share_of(name, pair.slot.tensor, tensor.detach())
        self._receive(pair, tensor)

    def _receive(self, pair: Pair, tensor: torch.Tensor) -> None:
        raise NotImplementedError


class Filling(ModuleRequest):
    """Tensors that exist are written in place. Those on the meta device are replaced at the end."""

    def __init__(
        self, tensor_options: TensorOptions, matched: Match, *, strict: bool, atomic: bool
    ) -> None:
        refuse_load_hooks(matched.module)
        super().__init__(tensor_options, matched, strict=strict)
        if self.device.is_meta:
            raise ValueError("load_into makes meta tensors real, so its device cannot be meta")
        self._atomic = atomic
        self._devices = devices.DeviceCache(tensor_options.cuda_context)
        self._meta_dtype_rule = DtypeRule(tensor_options.dtype)
        self._direct: dict[Target, Pair] = {}
        self._staged: dict[Slot, torch.Tensor] = {}
        self._replacements: dict[Slot, torch.Tensor] = {}
        self._written: set[Slot] = set()
        for pair in matched.pairs:
            self._want_pair(pair)
        self._extra_state = [
            (owner, tree.replace_leaves(value, TensorEntry, self.add_unconverted))
            for owner, value in matched.extra_state.values()
        ]

    def _want_pair(self, pair: Pair) -> None:
        local = dtensor.local_part(pair.slot.tensor)
        device = self.device if local.is_meta else self._devices.of(local)
        if self._atomic or local.is_meta or self._transform:
            self._want_apart(pair, devices.HOST if self._atomic else device, self._dtype_of(pair))
        else:
            ranges = dtensor.local_ranges(pair.name, pair.slot.tensor, pair.ranges)
            self._direct[self.fill(pair.name, pair.entry, ranges, local, device)] = pair

    def _dtype_of(self, pair: Pair) -> str:
        tensor = pair.slot.tensor
        if not tensor.is_meta:
            return pair.dtype
        info = TensorInfo(pair.dtype, tuple(tensor.shape), tensor.numel() * tensor.element_size())
        return self._meta_dtype_rule.dtype_for(pair.name, info)

    def _receive(self, pair: Pair, tensor: torch.Tensor) -> None:
        if pair.slot.tensor.is_meta:
            dtype = ops.torch_dtype(self._dtype_of(pair))
            self._replacements[pair.slot] = _compact(tensor.to(dtype))
        elif self._atomic:
            self._staged[pair.slot] = tensor
        else:
            self._write(pair.slot, tensor)

    def _write(self, slot: Slot, tensor: torch.Tensor) -> None:
        self._written.add(slot)
        ops.copy(ops.writable(dtensor.local_part(slot.tensor)), tensor)

    def prepare_commit(self) -> None:
        """All that can run out of memory, so that the commit cannot."""
        if self._replacements and not self.device.is_host:
            # What `empty_weights` left real would otherwise stay behind on the CPU.
            for slot in self.matched.slots:
                if slot.tensor.device.type == "cpu" and not isinstance(slot.tensor, nn.Parameter):
                    value = self._staged.pop(slot, slot.tensor)
                    self._replacements[slot] = value.to(slot.tensor.dtype)
            self.device.compute(self._move_replacements)
        for slot, tensor in self._replacements.items():
            self._replacements[slot] = _as_replacement(slot.tensor, tensor)

    def _move_replacements(self) -> None:
        for slot, tensor in self._replacements.items():
            if self._devices.of(tensor).is_host:
                moved = self.device.empty(tuple(tensor.shape), tensor.dtype)
                self._replacements[slot] = moved
                ops.copy(moved, tensor)

    def commit(self) -> None:
        for slot, tensor in self._staged.items():
            device = self._devices.of(dtensor.local_part(slot.tensor))
            device.run(partial(self._write, slot, tensor))
        for slot, tensor in self._replacements.items():
            self._written.add(slot)
            for owner, attribute in slot.owners:
                setattr(owner, attribute, tensor)
        for owner, value in self._extra_state:
            owner.set_extra_state(tree.replace_leaves(value, Target, self._result_by_name))
        self._count_writes()
        matched = self.matched
        run_post_hooks(matched.module, matched.missing, matched.unexpected)
        if matched.left_meta:
            _log.warning("buffers that are still on the meta device: %r", matched.left_meta)

    def _changed_slots(self) -> set[Slot]:
        return self._written | {pair.slot for t, pair in self._direct.items() if t.is_touched}

    def _count_writes(self) -> None:
        for slot in self._changed_slots():
            ops.count_write(slot.tensor)

    def changed(self) -> list[str]:
        slots = self._changed_slots()
        return [name for slot in self.matched.slots if slot in slots for name in slot.names]

    def drop_tensors(self) -> None:
        self._count_writes()
        super().drop_tensors()
        self._staged.clear()
        self._replacements.clear()


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_replacement(old: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    new = dtensor.like(old, local)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
        if not dtensor.is_distributed(old):
            new.__class__ = type(old)
    if not dtensor.is_distributed(old):
        vars(new).update(vars(old))
    return new
