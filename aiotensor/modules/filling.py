"""Puts the values of a checkpoint into a module, for `load_into`.

Each tensor of the module is filled in one of six ways:

- Usually the pipeline writes straight into the tensor's memory.
- With a `transform`, the stored tensor is read into a temporary, transformed, and copied in.
- With `atomic`, the stored tensor is staged on the CPU, and copied in at the commit.
- With `patch`, a delta's changes are applied to the tensor at the commit (`patching`).
- A tensor on the meta device has no memory, so a new tensor replaces it at the commit.
- A delegated submodule's values are staged on the CPU, and its own code loads them at the commit.

The module's code can reject a checkpoint only by running. In an atomic commit the delegates
therefore come first, under a `Snapshot` that undoes them.
"""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from aiotensor.core.errors import SourceChangedError
from aiotensor.format.manifest import TensorInfo
from aiotensor.modules import dtensor, fsdp, hooks, replacing
from aiotensor.modules.delegation import Delegate, Outcome
from aiotensor.modules.matching import ModuleMatch, TensorPair
from aiotensor.modules.mismatches import raise_mismatches
from aiotensor.modules.request import ModuleRequest
from aiotensor.modules.slots import Slot, is_plain_tensor
from aiotensor.modules.snapshot import Snapshot
from aiotensor.modules.ties import TieCheck
from aiotensor.pipeline.load.request import Target
from aiotensor.tensors import devices, ops
from aiotensor.tensors.casting import DtypeRule
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.modules.patching import ModulePatches

_log = logging.getLogger("aiotensor")


class FillRequest(ModuleRequest):
    """The read request of `load_into`.

    After the transfer, call `prepare_commit` and then `commit`, both off the event loop. The lists
    of names in `matched` are final after that. Call `drop_tensors` at the end, even after an error.
    """

    def __init__(
        self,
        tensor_options: TensorOptions,
        matched: ModuleMatch,
        *,
        strict: bool,
        atomic: bool,
        patches: "ModulePatches | None" = None,
    ) -> None:
        self._patches = patches
        streamed = [s for s in matched.found.submodules if s not in matched.delegate_of]
        self._hooks_may_excuse = hooks.may_excuse_names(streamed)
        awaits_excuse = self._hooks_may_excuse and bool(matched.missing or matched.unexpected)
        super().__init__(tensor_options, matched, strict=strict and not awaits_excuse)
        if self.device.is_meta:
            raise ValueError("load_into makes meta tensors real, so its device cannot be meta")
        raise_mismatches(f"{name!r} is not a plain tensor" for name in matched.other_tensors)
        self._strict = strict
        # Wrong names must leave the module unchanged, even if only its post-hooks can judge them.
        self._atomic = atomic or (strict and awaits_excuse)
        self._cuda_context = tensor_options.cuda_context
        self._meta_dtype_rule = DtypeRule(tensor_options.dtype)
        self._in_place: dict[Target, TensorPair] = {}
        """The targets that are the module's own memory."""
        self._addresses: dict[Slot, int] = {}
        """Where the values went that were written before the commit."""
        self._staged: dict[Slot, torch.Tensor] = {}
        """The values that the commit copies into existing tensors."""
        self._replacements: dict[Slot, torch.Tensor] = {}
        """The tensors that the commit sets as attributes, in place of the existing tensors."""
        self._blanks: set[Slot] = set()
        """The replacements that a delegate has to fill."""
        self._values: dict[str, Any] = {}
        """The delegates' values and the extra state, from `prepare_commit` on."""
        self._written: set[Slot] = set()
        """The slots that this class has changed, as opposed to the pipeline."""
        self._started: list[Delegate] = []
        self._ties = TieCheck()
        self._add_targets()

    def _add_targets(self) -> None:
        matched = self.matched
        for pair in matched.pairs:
            if not (self._patches and pair.slot in self._patches.slots):
                self._add_pair(pair)
        self._overridden = set(matched.overridden)
        self._disputed = {pair.slot for pair in matched.overridden}
        for pair in matched.overridden:
            self._read_into_new_tensor(pair, devices.HOST, self._final_dtype(pair.slot))
        for delegate in matched.delegates:
            self._read_values(delegate.tensors, delegate.values)
        self._read_values({}, {name: value for name, (_, value) in matched.extra_state.items()})

    def _add_pair(self, pair: TensorPair) -> None:
        local = dtensor.local_tensor(pair.slot.tensor)
        device = self._new_device(pair.slot) if local.is_meta else self._devices.device_of(local)
        if self._atomic:
            self._read_into_new_tensor(pair, devices.HOST, self._final_dtype(pair.slot, pair.name))
        elif local.is_meta or self._transform or pair.is_boxed_scalar(pair.stored_shape):
            self._read_into_new_tensor(pair, device, self._final_dtype(pair.slot, pair.name))
        else:
            ranges = dtensor.local_ranges(pair.name, pair.slot.tensor, pair.ranges)
            self._addresses[pair.slot] = local.data_ptr()
            target = self.add_user_tensor(pair.name, pair.entry, ranges, local, device)
            self._in_place[target] = pair

    def _new_device(self, slot: Slot) -> devices.Device:
        """Return where a meta tensor becomes real. A `DTensor` has to be on its mesh's device."""
        if self.device.is_host and dtensor.mesh_device_type(slot.tensor) == "cuda":
            return devices.resolve_device("cuda", self._cuda_context)
        return self.device

    def _final_dtype(self, slot: Slot, name: str | None = None) -> str:
        """A real tensor keeps its dtype. The `dtype` option applies only to meta tensors."""
        tensor, dtype = slot.tensor, ops.dtype_name(slot.tensor.dtype)
        if not tensor.is_meta:
            return dtype
        shape = torch.Size([0]) if nn.parameter.is_lazy(tensor) else tensor.shape
        info = TensorInfo(dtype, tuple(shape), shape.numel() * tensor.dtype.itemsize)
        return self._meta_dtype_rule.dtype_for(name or slot.names[-1], info)

    def _on_loaded(self, pair: TensorPair, tensor: torch.Tensor) -> None:
        slot = pair.slot
        if slot in self._disputed:
            self._ties.add(slot, pair.name, tensor, ops.torch_dtype(self._final_dtype(slot)))
            if pair in self._overridden:
                return
        if slot.tensor.is_meta:
            dtype = ops.torch_dtype(self._final_dtype(slot, pair.name))
            with single_threaded():
                self._replacements[slot] = replacing.compact(tensor.to(dtype))
        elif self._atomic:
            self._staged[slot] = tensor
        else:
            with single_threaded():
                self._addresses[slot] = dtensor.local_tensor(slot.tensor).data_ptr()
                self._write(slot, tensor)

    def _write(self, slot: Slot, tensor: torch.Tensor) -> None:
        local = dtensor.local_tensor(slot.tensor)
        ops.check_storage(slot.names[0], local)
        if local.shape != tensor.shape:
            raise _replaced_error(slot)
        self._written.add(slot)
        ops.copy(ops.writable_alias(local), tensor)

    def prepare_commit(self) -> None:
        """Do the slow work, and the work that can run out of memory, before any lock is taken."""
        self._values = {name: self._take_value(name) for name in list(self._pending_values)}
        for pair in self._in_place.values() if self._disputed else ():
            if pair.slot in self._disputed:
                self._check_not_moved(pair.slot, [pair.slot.tensor])
                local = dtensor.local_tensor(pair.slot.tensor)
                self._ties.add(pair.slot, pair.name, local, local.dtype)
        finished: dict[Slot, torch.Tensor] = {}
        for delegate in self.matched.delegates:
            for slot in dict.fromkeys(delegate.slots.values()):
                if (replacement := self._prepare_delegated(slot)) is not None:
                    finished[slot] = replacement
        if (self._replacements or finished) and not self.device.is_host:
            # `empty_weights` leaves buffers on the CPU. They must follow the parameters.
            for slot in dict.fromkeys(self.matched.found.slots.values()):
                is_buffer = slot.is_plain and not isinstance(slot.tensor, nn.Parameter)
                if is_buffer and slot.tensor.device.type == "cpu":
                    value = self._staged.pop(slot, slot.tensor)
                    self._replacements[slot] = value.to(slot.tensor.dtype)
            self.device.compute(self._move_replacements_to_device)
        for slot, tensor in self._replacements.items():
            self._replacements[slot] = replacing.wrap_like(slot.tensor, tensor)
        self._replacements |= finished

    def _prepare_delegated(self, slot: Slot) -> torch.Tensor | None:
        """Ready a delegated slot and its values. Returns a replacement that needs no wrapping."""
        old = slot.tensor
        names = [name for name in slot.names if isinstance(self._values.get(name), torch.Tensor)]
        is_lazy = nn.parameter.is_lazy(old)
        fitting = [name for name in names if is_lazy or self._values[name].shape == old.shape]
        plain = [name for name in fitting if is_plain_tensor(self._values[name])]
        for name in plain if len(slot.names) > 1 else ():  # a hook may supply the other names
            self._ties.add(slot, name, self._values[name], old.dtype)
        for name in plain if dtensor.is_dtensor(old) else ():
            shard = replacing.compact(dtensor.take_local_shard(name, old, self._values[name]))
            self._values[name] = dtensor.distribute_like(old, shard)
        if not old.is_meta:
            return None
        dtype, device = self._final_dtype(slot), self.device.torch_device
        if is_lazy:
            self._blanks.add(slot)
            return replacing.lazy_like(old, ops.torch_dtype(dtype), device)
        if fitting and not (slot.is_plain and fitting[-1] in plain):
            adopted = replacing.adopt(old, self._values[fitting[-1]], device)
            self._values.update(dict.fromkeys(fitting, adopted))
            return adopted
        if slot.is_plain:
            self._blanks.add(slot)
            self._replacements[slot] = replacing.blank_like(old, dtype)
        return None

    def _move_replacements_to_device(self) -> None:
        for slot, tensor in self._replacements.items():
            if self._devices.device_of(tensor).is_host:
                moved = self.device.empty(tuple(tensor.shape), tensor.dtype)
                self._replacements[slot] = moved
                ops.copy(moved, tensor)

    def commit(self) -> None:
        """Put everything that was staged in the module, and run the module's code.

        The commit runs on one thread while the module is unusable, so torch may use every core.
        """
        matched = self.matched
        fsdp.reshard(matched.found.submodules[0].module)
        self._check_slots()
        snapshot = Snapshot(self._devices)
        can_undo = self._atomic
        try:
            if can_undo:
                snapshot.add(submodule.module for submodule in matched.delegate_of)
            errors = self._run_delegates() if matched.delegates else []
            if errors or not self._hooks_may_excuse:
                self._raise_if_mismatched(errors)
            if self._patches:  # after the delegates, whose code may write to any tensor
                self._patches.check_unchanged()
            can_undo &= self._strict and bool(matched.missing or matched.unexpected)
            if can_undo:
                snapshot.add(submodule.module for submodule in matched.found.submodules)
            self._commit_streamed()
            self._raise_if_mismatched([])
        except BaseException:
            if can_undo:
                snapshot.restore()
                self._written.clear()
                self._started.clear()
            raise
        self._warn()

    def _check_slots(self) -> None:
        """Raise if the application has freed or replaced tensors in a way that loses their values.

        A staged value can still go into a replacement, if that is like the tensor it replaced.
        """
        for slot in self._addresses:
            self._check_not_moved(slot, slot.current_tensors())
        for slot, staged in self._staged.items():
            first, *others = slot.current_tensors()
            if first is not slot.tensor:
                if not (isinstance(first, torch.Tensor) and is_plain_tensor(first)):
                    raise _replaced_error(slot)
                slot.tensor = first
            local = dtensor.local_tensor(slot.tensor)
            ops.check_storage(slot.names[0], local)
            is_tied = all(_address_of(other) == local.data_ptr() for other in others)
            if local.shape != staged.shape or local.is_meta or not is_tied:
                raise _replaced_error(slot)
        for delegate in self.matched.delegates:
            for name, slot in delegate.slots.items():
                if slot.is_plain:
                    ops.check_storage(name, dtensor.local_tensor(slot.tensor))

    def _check_not_moved(self, slot: Slot, tensors: list[object]) -> None:
        ops.check_storage(slot.names[0], dtensor.local_tensor(slot.tensor))
        if any(_address_of(tensor) != self._addresses[slot] for tensor in tensors):
            raise _replaced_error(slot)

    def _run_delegates(self) -> list[str]:
        """Let the submodules load themselves, and add their reports to the match.

        Returns their errors. Ties can span delegates, so names are judged after the last has run.
        """
        matched = self.matched
        slots = dict.fromkeys(slot for d in matched.delegates for slot in d.slots.values())
        installed = {s: self._replacements.pop(s) for s in slots if s in self._replacements}
        for slot, tensor in installed.items():
            self._written.add(slot)
            slot.install(tensor)
        given, total = set(self._values), Outcome()
        for delegate in matched.delegates:
            self._started.append(delegate)
            state = {name: self._values.pop(name) for name in (*delegate.tensors, *delegate.values)}
            outcome = delegate.load(state, matched.found, matched.stored)
            total.add(outcome)
            matched.has_taken_values |= not delegate.tensors.keys() <= set(outcome.unexpected)
        for name, value in total.converted.items():
            slot = matched.found.slots[name]
            if is_plain_tensor(value) and not (value.is_meta or dtensor.is_dtensor(value)):
                self._ties.add(slot, name, value, slot.tensor.dtype)
        loaded, missing = set(total.loaded), set(total.missing)
        for slot in slots:
            is_loaded = not loaded.isdisjoint(slot.names)
            if (
                slot in self._blanks
                and not (is_loaded and given.intersection(slot.names))
                and slot.current_tensors()[0] is installed[slot]
                and replacing.is_still_blank(installed[slot], is_loaded)
            ):
                slot.install(slot.tensor)
                expected = filter(matched.stored.is_expected, slot.names)
                matched.still_meta += [name for name in expected if name not in missing]
            elif is_loaded:
                matched.loaded += slot.names
                missing.difference_update(slot.names)  # one name of a tied tensor is enough
        matched.loaded += [name for name in total.loaded if name not in matched.found.slots]
        matched.missing += [name for name in total.missing if name in missing]
        matched.unexpected += total.unexpected
        return total.errors

    def _commit_streamed(self) -> None:
        matched = self.matched
        if self._patches:
            self._written |= self._patches.slots
            self._patches.apply()
        for slot, tensor in self._staged.items():
            device = self._devices.device_of(dtensor.local_tensor(slot.tensor))
            device.run_copies(partial(self._write, slot, tensor))
        for slot, tensor in self._replacements.items():
            self._written.add(slot)
            slot.install(tensor)
        for name, (owner, _) in matched.extra_state.items():
            owner.set_extra_state(self._values.pop(name))
        self._bump_versions()
        matched.missing, matched.unexpected = hooks.run_post_hooks(
            matched.found, matched.delegate_of, matched.missing, matched.unexpected
        )

    def _raise_if_mismatched(self, errors: list[str]) -> None:
        matched = self.matched
        names = (matched.missing, matched.unexpected) if self._strict else ([], [])
        matched.explainer.raise_if_any(*names, errors)

    def _warn(self) -> None:
        matched = self.matched
        self._ties.warn_of_differences()
        has_strays = matched.missing or matched.unexpected
        if has_strays and not (matched.loaded or matched.has_taken_values):
            matched.explainer.warn_that_nothing_matched(matched.missing, matched.unexpected)
        if matched.still_meta:
            _log.warning("buffers that are still on the meta device: %r", matched.still_meta)

    def _changed_slots(self) -> set[Slot]:
        touched = {pair.slot for target, pair in self._in_place.items() if target.is_touched}
        return self._written | touched

    def _bump_versions(self) -> None:
        for slot in self._changed_slots():
            if slot.is_plain:
                ops.bump_version(slot.tensor)

    def changed_names(self) -> list[str]:
        """Return the names of the module's tensors that may have been written so far."""
        slots = self._changed_slots().union(*(d.slots.values() for d in self._started))
        names = [name for name, slot in self.matched.found.slots.items() if slot in slots]
        return names + [name for delegate in self._started for name in delegate.other_names]

    def drop_tensors(self) -> None:
        self._bump_versions()  # a load that failed may have written to the module too
        super().drop_tensors()
        self._patches = None
        self._staged.clear()
        self._replacements.clear()
        self._values.clear()


def _address_of(tensor: object) -> int | None:
    return dtensor.local_tensor(tensor).data_ptr() if isinstance(tensor, torch.Tensor) else None


def _replaced_error(slot: Slot) -> SourceChangedError:
    return SourceChangedError(
        f"the module's {slot.names[0]!r} was moved or replaced while it was being loaded; pause "
        "offloading during the load, or pass atomic=True and a lock that the offloader takes too"
    )
