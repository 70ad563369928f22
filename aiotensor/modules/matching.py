"""Pairs the values of a checkpoint with those of a module by name, and finds what does not fit.

Matching needs only the manifest, so it happens before any tensor is read or changed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.format.view import Ranges
from aiotensor.modules import dtensor, hooks
from aiotensor.modules.delegation import Delegate, choose_delegates
from aiotensor.modules.mismatches import Explainer, warn_of_removed_submodules
from aiotensor.modules.slots import ModuleSlots, Slot, Submodule, find_slots
from aiotensor.modules.stored import StoredState, is_tensor_value
from aiotensor.pipeline.selection import Catalog, SelectedTensors, Selection
from aiotensor.tensors import ops, quantized
from aiotensor.tensors.casting import can_cast


@dataclass(frozen=True, eq=False)
class TensorPair:
    """A plain tensor of the module, and the stored tensor that belongs in it."""

    name: str
    """The name in the module."""
    slot: Slot
    entry: TensorEntry
    ranges: Ranges | None
    """What the `slices` option takes of the stored tensor, or None for all of it."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the stored tensor after slicing."""
        return self.entry.shape if self.ranges is None else tuple(map(len, self.ranges))

    @property
    def module_dtype(self) -> str:
        return ops.dtype_name(self.slot.tensor.dtype)

    def is_boxed_scalar(self, shape: Sequence[int]) -> bool:
        """Return whether a value of this shape is a scalar as torch stored it before 0.4."""
        return shape == (1,) and not self.slot.tensor.dim()

    def mismatch(self, shape: Sequence[int], dtype: str) -> str | None:
        """Say why a value of this shape and dtype cannot fill the slot, or return None."""
        shape, module_shape = tuple(shape), tuple(self.slot.tensor.shape)
        if shape != module_shape and not self.is_boxed_scalar(shape):
            return (
                f"{self.name!r} has shape {shape} in the checkpoint, {module_shape} in the module"
            )
        if not _is_castable(dtype, self.module_dtype):
            return f"{self.name!r} is {dtype} in the checkpoint, {self.module_dtype} in the module"
        return None


@cache
def _is_castable(from_dtype: str, to_dtype: str) -> bool:
    drops_imaginary_part = "complex" in from_dtype and "complex" not in to_dtype
    return not drops_imaginary_part and can_cast(from_dtype, to_dtype)


@dataclass
class ModuleMatch:
    """The result of matching a checkpoint with a module.

    The lists of names leave out the delegated submodules, whose own code decides about theirs.
    """

    found: ModuleSlots
    stored: StoredState
    explainer: Explainer
    delegates: list[Delegate] = field(default_factory=list)
    delegate_of: dict[Submodule, Delegate] = field(default_factory=dict)
    """The delegate that each submodule belongs to, unless the submodule is streamed."""
    pairs: list[TensorPair] = field(default_factory=list)
    overridden: list[TensorPair] = field(default_factory=list)
    """The earlier names of tied tensors, if the checkpoint stores them apart from the last name."""
    extra_state: dict[str, tuple[nn.Module, Tree]] = field(default_factory=dict)
    """For each name of extra state, the submodule that takes it and its stored value."""
    other_tensors: SelectedTensors = field(default_factory=dict)
    other_values: dict[str, Tree] = field(default_factory=dict)
    """What the checkpoint has for values that are not plain, if nothing is delegated."""
    loaded: list[str] = field(default_factory=list)
    """The module's names that get a value, including every name of a tied tensor."""
    missing: list[str] = field(default_factory=list)
    """The names that the module needs and the checkpoint lacks."""
    unexpected: list[str] = field(default_factory=list)
    """The selected names of the checkpoint that the module lacks."""
    still_meta: list[str] = field(default_factory=list)
    """Optional buffers that the checkpoint lacks, and that therefore stay on the meta device."""
    has_taken_values: bool = False
    """True once a delegate has accepted a stored tensor, under whatever name."""

    def check(
        self, strict: bool, transform: Callable[[str, torch.Tensor], torch.Tensor] | None
    ) -> None:
        """Raise one `MismatchError` for all the shapes and dtypes that do not fit.

        With `strict`, missing and unexpected names are errors too. `transform` is tried on a meta
        tensor for each pair, to learn the shape and dtype that it returns.
        """
        problems: list[str | None] = []
        for pair in (*self.overridden, *self.pairs):
            if not transform:
                problems.append(
                    _raw_mismatch(pair.name, pair.entry, pair.slot)
                    or pair.mismatch(pair.stored_shape, pair.entry.dtype)
                )
                continue
            # A transform that needs real values fails here. Its result is checked during the load.
            with suppress(Exception):
                dtype = ops.torch_dtype(pair.entry.dtype)
                meta = torch.empty(pair.stored_shape, dtype=dtype, device="meta")
                result = transform(pair.name, meta)
                problems.append(pair.mismatch(result.shape, ops.dtype_name(result.dtype)))
        for delegate in self.delegates:
            problems += _quantization_mismatches(delegate, is_transformed=bool(transform))
        names = (self.missing, self.unexpected) if strict else ([], [])
        self.explainer.raise_if_any(*names, problems)

    def is_streamed(self, name: str) -> bool:
        return not self.delegates or self.found.owner_of(name) not in self.delegate_of


def _raw_mismatch(name: str, entry: TensorEntry, slot: Slot) -> str | None:
    """Refuse to cast the bytes of a type that torch lacks, as if each byte were a value."""
    raw_dtype = entry.notes and entry.notes.raw_dtype
    if not raw_dtype or slot.tensor.dtype in (torch.uint8, torch.int8):
        return None
    return (
        f"{name!r} is raw bytes of the type {raw_dtype[:200]!r} in the checkpoint, "
        f"{ops.dtype_name(slot.tensor.dtype)} in the module; decode them with a transform"
    )


def _quantization_mismatches(delegate: Delegate, *, is_transformed: bool) -> list[str | None]:
    """Find these before anything is read, unless the module's code may convert the weights."""
    if any(hooks.has_custom_loading(member, delegate.tensors) for member in delegate.members):
        return []
    stored = [
        (name, delegate.tensors[name][0], slot)
        for name, slot in delegate.slots.items()
        if name in delegate.tensors
    ]
    return [
        quantized.why_not_copyable(name, entry, slot.tensor)
        for name, entry, slot in stored
        if not slot.tensor.is_meta
    ] + [_raw_mismatch(*values) for values in stored if not is_transformed]


def match_module(
    module: nn.Module, catalog: Catalog, selection: Selection, root: str | None, *, delegating: bool
) -> ModuleMatch:
    """Pair the selected values of a checkpoint with a module's. Runs in a worker.

    Names, shapes and dtypes that do not fit are not errors here: `ModuleMatch.check` raises those.
    Without `delegating`, every value is paired by its name, whatever code the module has.
    """
    found, catalog = find_slots(module), quantized.group_parts(catalog)
    stored = StoredState(catalog, selection, found)
    matched = ModuleMatch(found, stored, Explainer(found, stored, catalog, selection, root))
    _reject_freed_tensors(found, stored)
    if delegating:
        matched.delegates = choose_delegates(found, stored)
        matched.delegate_of = {
            member: delegate for delegate in matched.delegates for member in delegate.members
        }
    for submodule in found.submodules:
        if submodule.module._load_state_dict_pre_hooks and submodule not in matched.delegate_of:
            hooks.update_old_names(submodule, stored.tensors)
    _match_values_that_are_not_plain(matched)
    _match_extra_state(matched)
    _match_slots(matched)
    return matched


def _reject_freed_tensors(found: ModuleSlots, stored: StoredState) -> None:
    for name, slot in found.slots.items():
        if slot.is_plain or name not in stored.tensors:
            continue
        if ops.why_unsupported(dtensor.local_tensor(slot.tensor)) == ops.FREED:
            raise ValueError(f"the module's {name!r} is {ops.FREED}, which cannot be filled")


def _match_values_that_are_not_plain(matched: ModuleMatch) -> None:
    """Match what `load_into` would delegate. If it has, only unexpected tensors are left."""
    found, stored = matched.found, matched.stored
    for name, value in list(stored.whole_values.items()):
        if name in found.derived or (name in found.slots and is_tensor_value(value)):
            matched.other_values[name] = stored.take_whole(name)
        elif is_tensor_value(value):
            stored.take_whole(name)
            matched.unexpected.append(name)
    for name, (entry, _) in list(stored.tensors.items()):
        slot = found.slots.get(name)
        if name in found.derived or (slot and not (slot.is_plain and type(entry) is TensorEntry)):
            matched.other_tensors[name] = stored.tensors.pop(name)
    matched.missing += [
        name
        for name in found.derived
        if name not in matched.other_tensors
        and name not in matched.other_values
        and name not in found.slots
        and matched.is_streamed(name)
        and stored.is_expected(name)
    ]


def _match_extra_state(matched: ModuleMatch) -> None:
    stored = matched.stored
    for name, owner in matched.found.extra_state.items():
        if name in stored.extra_state:
            matched.extra_state[name] = owner, stored.extra_state[name]
        elif matched.is_streamed(name) and stored.is_expected(name):
            matched.missing.append(name)


def _match_slots(matched: ModuleMatch) -> None:
    found, stored = matched.found, matched.stored
    pairs: dict[Slot, TensorPair] = {}
    earlier, used = [], set()
    for name, slot in found.slots.items():
        if name not in stored.tensors:
            continue
        pair = TensorPair(name, slot, *stored.tensors[name])
        # torch ignores a non-persistent buffer, so one of another shape must not stop the load.
        must_fit = slot.is_persistent or isinstance(slot.tensor, nn.Parameter)
        if must_fit or pair.stored_shape == slot.tensor.shape:
            if slot in pairs:
                earlier.append(pairs[slot])
            pairs[slot] = pair  # the last name of a tied tensor wins, as it does in torch
            used.add(name)
    matched.pairs = list(pairs.values())
    matched.overridden = [
        pair
        for pair in earlier
        if (pair.entry, pair.ranges) != (pairs[pair.slot].entry, pairs[pair.slot].ranges)
    ]
    others = [*matched.other_tensors, *matched.other_values]
    filled = {*pairs, *(found.slots[name] for name in others if name in found.slots)}
    for name, slot in found.slots.items():
        if slot in filled:
            matched.loaded.append(name)
        elif not (matched.is_streamed(name) and stored.is_expected(name)):
            continue
        elif slot.is_persistent and not _predates_buffer(matched, name):
            matched.missing.append(name)
        elif slot.tensor.is_meta:
            matched.still_meta.append(name)
    matched.loaded += [name for name in others if name not in found.slots]
    matched.loaded += matched.extra_state
    unused = [
        *(name for name in stored.tensors if name not in used),
        *(name for name in stored.dataless if name not in found),
        *(name for name in stored.extra_state if name not in matched.extra_state),
    ]
    ignored = dict.fromkeys(filter(found.is_below_removed_submodule, unused))
    warn_of_removed_submodules(list(ignored))
    matched.unexpected += [name for name in unused if name not in ignored]


def _predates_buffer(matched: ModuleMatch, name: str) -> bool:
    """BatchNorm got `num_batches_tracked` in version 2. A module without a version is older."""
    if name.rpartition(".")[2] != "num_batches_tracked" or name in matched.stored.dataless:
        return False
    owner = matched.found.owner_of(name)
    version = matched.stored.metadata_of(owner).get("version")
    is_norm = isinstance(owner.module, nn.modules.batchnorm._NormBase)
    return not isinstance(version, int) or (is_norm and version < 2)
