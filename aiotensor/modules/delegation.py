"""Hands a submodule's part of a checkpoint to the submodule's own loading code.

`load_into` streams into plain tensors by name. That is not what `load_state_dict` would do if the
module has load hooks, if a tensor is lazy, sparse or of a subclass, or if the state dict has values
that the module computes. Such a submodule, with everything below it, becomes a `Delegate`: its
values are read to the CPU, and at the commit they go through the steps of `load_state_dict`.

Invariants:

- Delegates do not overlap, and a tied tensor is either streamed or delegated under all its names.
- The module's code runs once, with real values. It is never rehearsed, because it has side effects.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from aiotensor.format.composite import holds_tensors
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.modules import bitsandbytes, hooks
from aiotensor.modules.mismatches import warn_of_removed_submodules
from aiotensor.modules.slots import (
    EXTRA_STATE,
    ModuleSlots,
    Slot,
    Submodule,
    direct_tensors,
    without_wrappers,
)
from aiotensor.modules.stored import StoredState, is_tensor_value
from aiotensor.pipeline.selection import SelectedTensors

_TORCH_ERROR_HEADING = "Error(s) in loading state_dict"


@dataclass
class Outcome:
    """What a submodule's code reported."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    loaded: list[str] = field(default_factory=list)
    converted: dict[str, Any] = field(default_factory=dict)
    """The values of tied tensors that the code has renamed or replaced, by their final names."""

    def add(self, other: "Outcome") -> None:
        self.missing += other.missing
        self.unexpected += other.unexpected
        self.errors += other.errors
        self.loaded += other.loaded
        self.converted |= other.converted


@dataclass(eq=False)
class Delegate:
    """A submodule that loads itself and its children, and the stored values that it is given."""

    members: list[Submodule]
    """The submodule and then all below it."""
    slots: dict[str, Slot] = field(default_factory=dict)
    other_names: list[str] = field(default_factory=list)
    """The rest of its state dict: extra state and derived values."""
    tensors: SelectedTensors = field(default_factory=dict)
    values: dict[str, Tree] = field(default_factory=dict)
    """The stored values that are not one dense tensor."""

    def load(self, state: dict[str, Any], found: ModuleSlots, stored: StoredState) -> Outcome:
        """Run the submodule's code on `state`, which has the loaded `tensors` and `values`."""
        names = [*self.slots, *self.other_names]
        if not state and names and not any(map(stored.is_expected, names)):
            return Outcome()  # `select` leaves the submodule out, and some code fails on nothing
        outcome, top = Outcome(), self.members[0]
        metadata = OrderedDict((member.path, stored.metadata_of(member)) for member in self.members)
        is_inference = any(s.is_plain and s.tensor.is_inference() for s in self.slots.values())
        with torch.inference_mode() if is_inference else nullcontext():
            copy = OrderedDict(state)  # hooks change it
            if not top.path and hooks.overrides_load_state_dict(top.module):
                if any(metadata.values()):
                    vars(copy)["_metadata"] = metadata
                self._call_override(copy, outcome)
            else:
                _load(top.module, top.path, top.prefix, copy, metadata, outcome)
            self._fill_non_persistent_buffers(state, outcome)
        outcome.converted = {
            name: value
            for name, value in outcome.converted.items()
            if name in self.slots
            and len(self.slots[name].names) > 1
            and value is not state.get(name)
        }
        self._count_names(state, found, stored, outcome)
        return outcome

    def _call_override(self, state: dict[str, Any], outcome: Outcome) -> None:
        """Call a model's own `load_state_dict`, which may take no `strict` and return nothing."""
        top, given = self.members[0], dict.fromkeys(state)
        parameters = inspect.signature(top.module.load_state_dict).parameters.values()
        takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
        try:
            with _recorded_loads(self.members) as reports:
                options = {"strict": False} if takes_strict else {}
                result = top.module.load_state_dict(state, **options)
        except RuntimeError as error:
            if not str(error).startswith(_TORCH_ERROR_HEADING):
                raise
            outcome.errors += str(error).split("\n\t")[1:]
            return
        if hasattr(result, "missing_keys") and (top in reports or not reports):
            reports[top] = result
        own = dict.fromkeys([*self.slots, *self.other_names])
        if top in reports:
            outcome.missing += reports[top].missing_keys
            outcome.unexpected += reports[top].unexpected_keys
        elif reports:  # it passed the values on to submodules
            for member, keys in reports.items():
                for key in keys.missing_keys:
                    outcome.missing.append(key if key in own else member.prefix + key)
                outcome.unexpected += [key for key in keys.unexpected_keys if key not in own]
        else:  # it copied them itself, and was told not to complain
            needed = [name for name, slot in self.slots.items() if slot.is_persistent]
            outcome.missing += [name for name in (*needed, *self.other_names) if name not in given]
            outcome.unexpected += [name for name in given if name not in own]

    def _fill_non_persistent_buffers(self, state: dict[str, Any], outcome: Outcome) -> None:
        for name in list(outcome.unexpected):
            slot, value = self.slots.get(name), state.get(name)
            if slot and not slot.is_persistent and isinstance(value, torch.Tensor):
                buffer = slot.current_tensors()[0]
                if isinstance(buffer, torch.Tensor) and buffer.shape == value.shape:
                    buffer.detach().copy_(value)
                    outcome.unexpected.remove(name)

    def _count_names(
        self, state: dict[str, Any], found: ModuleSlots, stored: StoredState, outcome: Outcome
    ) -> None:
        """Work out what was loaded, and count names by the same rules as for streamed tensors."""
        missing = dict.fromkeys(map(without_wrappers, outcome.missing))
        unexpected = dict.fromkeys(map(without_wrappers, outcome.unexpected))
        ignored = [name for name in self.tensors if found.is_below_removed_submodule(name)]
        warn_of_removed_submodules(ignored)
        accepted = state.keys() - unexpected.keys() - set(ignored)
        # If the code took a name that is not the module's, it has converted an older layout.
        has_converted = any(name not in found for name in accepted)
        outcome.loaded = [
            name
            for name, slot in self.slots.items()
            if name not in missing
            and name not in stored.dataless
            and (name in accepted or (has_converted and slot.is_persistent))
        ]
        outcome.loaded += [name for name in self.other_names if name in accepted]
        # A metric does not report a missing state, but one that was saved without data is lost.
        missing |= dict.fromkeys(name for name in stored.dataless if name in self.other_names)
        # torch misses a parameter that `state_dict` leaves out, unless a derived value holds it.
        optional = {name for name, slot in self.slots.items() if not slot.is_persistent}
        needed = (name for name in missing if name not in optional or found.derived)
        outcome.missing = list(filter(stored.is_expected, needed))
        outcome.unexpected = [
            name
            for name in unexpected
            if name not in self.values or holds_tensors(self.values[name]) or _is_extra_state(name)
        ]


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == EXTRA_STATE


def _load(
    module: nn.Module,
    path: str,
    prefix: str,
    state: dict[str, Any],
    metadata: dict[str, dict[str, Any]],
    outcome: Outcome,
) -> None:
    """Take the steps of `load_state_dict`, which itself cannot start below the root.

    Hooks match whole names, so they must see the prefix that the submodule has in the model.
    """
    outcome.errors += bitsandbytes.load_4bit_weights(module, prefix, state)
    module._load_from_state_dict(
        state,
        prefix,
        metadata.get(path, {}),
        True,
        outcome.missing,
        outcome.unexpected,
        outcome.errors,
    )
    outcome.converted |= {
        key: state[key] for name, _ in direct_tensors(module) if (key := prefix + name) in state
    }
    for name, child in module._modules.items():
        if child is not None:
            child_path, child_prefix = f"{path}.{name}" if path else name, f"{prefix}{name}."
            below = {key: value for key, value in state.items() if key.startswith(child_prefix)}
            _load(child, child_path, child_prefix, below, metadata, outcome)
    hooks.call_post_hooks(module, outcome.missing, outcome.unexpected)


@contextmanager
def _recorded_loads(members: list[Submodule]) -> Iterator[dict[Submodule, Any]]:
    """Collect the result of each submodule on which torch's `load_state_dict` is called."""
    reports: dict[Submodule, Any] = {}

    def record(member: Submodule, _: nn.Module, keys: Any) -> None:
        # One call gives the same lists to all its modules, and to the outermost one last.
        if reports and next(reversed(reports.values())).missing_keys is keys.missing_keys:
            reports.popitem()
        reports.pop(member, None)
        reports[member] = keys

    with ExitStack() as stack:
        for member in members:
            hook = partial(record, member)
            stack.enter_context(nn.Module.register_load_state_dict_post_hook(member.module, hook))
        yield reports


def choose_delegates(found: ModuleSlots, stored: StoredState) -> list[Delegate]:
    """Find the submodules that must load themselves, and move their values out of `stored`."""
    custom = {s for s in found.submodules if hooks.has_custom_loading(s, stored.tensors)}
    custom.update(map(found.owner_of, found.derived))
    custom.update(
        found.owner_of(name)
        for name, slot in found.slots.items()
        if not _can_stream(name, slot, stored)
    )
    if not custom:
        return []
    delegate_of = _group_with_ties(found, custom)
    for name, slot in found.slots.items():
        if delegate := delegate_of.get(found.owner_of(name)):
            delegate.slots[name] = slot
    for name in (*found.derived, *found.extra_state):
        if name not in found.slots and (delegate := delegate_of.get(found.owner_of(name))):
            delegate.other_names.append(name)
    for name in list(stored.whole_values):
        if delegate := delegate_of.get(found.owner_of(name)):
            delegate.values[name] = stored.take_whole(name)
    for name in list(stored.extra_state):
        if delegate := delegate_of.get(found.owner_of(name)):
            delegate.values[name] = stored.extra_state.pop(name)
    for name in list(stored.tensors):
        if delegate := delegate_of.get(found.owner_of(name)):
            delegate.tensors[name] = stored.tensors.pop(name)
    return list(dict.fromkeys(delegate_of.values()))


def _can_stream(name: str, slot: Slot, stored: StoredState) -> bool:
    if name in stored.tensors:
        is_plain = slot.is_plain and type(stored.tensors[name][0]) is TensorEntry
        return is_plain and not bitsandbytes.is_stored_in_4bit(name, slot.tensor, stored.tensors)
    return not is_tensor_value(stored.whole_values.get(name))


def _group_with_ties(found: ModuleSlots, custom: set[Submodule]) -> dict[Submodule, Delegate]:
    """Group the submodules, adding to `custom` those that share a tensor with a delegate."""
    tied = {slot for slot in found.slots.values() if len(slot.names) > 1}
    owner_sets = [set(map(found.owner_of, slot.names)) for slot in tied]
    while True:
        delegate_of = _group(found, custom)
        shared = {
            owner
            for owners in owner_sets
            if not owners.isdisjoint(delegate_of)
            for owner in owners
            if owner not in delegate_of
        }
        if not shared:
            return delegate_of
        custom |= shared


def _group(found: ModuleSlots, custom: set[Submodule]) -> dict[Submodule, Delegate]:
    delegate_of: dict[Submodule, Delegate] = {}
    delegate = None
    for submodule in found.submodules:
        if not (delegate and delegate.members[0].contains(submodule)):
            delegate = Delegate([]) if submodule in custom else None
        if delegate:
            delegate.members.append(submodule)
            delegate_of[submodule] = delegate
    return delegate_of
