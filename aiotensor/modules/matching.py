"""Pairs the tensors of a checkpoint with those of a module by name, and reports what does not fit.

Matching needs only the manifest, so it happens before any tensor is read or changed.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from aiotensor.core.errors import MismatchError
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.format.view import Ranges
from aiotensor.modules import dtensor
from aiotensor.modules.slots import Slot, find_slots
from aiotensor.pipeline.selection import (
    Catalog,
    Rename,
    Selection,
    Selector,
    apply_rename,
    did_you_mean,
)
from aiotensor.tensors import ops
from aiotensor.tensors.casting import can_cast

# Matches a flat name up to and including its first "_extra_state" component.
_EXTRA_STATE_PREFIX = re.compile(r"(.*?\.)??_extra_state(?=\.|$)")
# Only this many missing names get a "did you mean" hint, because each hint is a slow search.
_MAX_HINTS = 20


@dataclass(frozen=True, eq=False)
class TensorPair:
    """A tensor of the module, and the stored tensor that belongs in it."""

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

    def mismatch(self, shape: Sequence[int], dtype: str) -> str | None:
        """Say why a value of this shape and dtype cannot fill the slot, or return None."""
        shape, module_shape = tuple(shape), tuple(self.slot.tensor.shape)
        if shape != module_shape:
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


@dataclass(frozen=True)
class ModuleMatch:
    """The result of matching a checkpoint with a module."""

    module: nn.Module
    slots: list[Slot]
    """Every distinct tensor of the module, whether or not the checkpoint has it."""
    pairs: list[TensorPair]
    extra_state: dict[str, tuple[nn.Module, Tree]]
    """For each name of extra state, the submodule that takes it and its stored value."""
    loaded: list[str]
    """The module's names that get a value, including every name of a tied tensor."""
    missing: list[str]
    """The names that the module needs and the checkpoint lacks."""
    unexpected: list[str]
    """The selected names of the checkpoint that the module lacks."""
    still_meta: list[str]
    """Optional buffers that the checkpoint lacks, and that therefore stay on the meta device."""

    def check(
        self, strict: bool, transform: Callable[[str, torch.Tensor], torch.Tensor] | None
    ) -> None:
        """Raise one `MismatchError` that lists every shape and dtype that does not fit.

        With `strict`, missing and unexpected names are errors too. `transform` is tried on a meta
        tensor for each pair, to learn the shape and dtype that it returns.
        """
        problems: list[str | None] = []
        if strict:
            for number, name in enumerate(self.missing):
                hint = did_you_mean(name, self.unexpected) if number < _MAX_HINTS else ""
                problems.append(f"{name!r} is missing from the checkpoint{hint}")
            problems += [f"{name!r} is not in the module" for name in self.unexpected]
        for pair in self.pairs:
            if not transform:
                problems.append(pair.mismatch(pair.stored_shape, pair.entry.dtype))
                continue
            # A transform that needs real values fails here. Its result is checked during the load.
            with suppress(Exception):
                dtype = ops.torch_dtype(pair.entry.dtype)
                meta = torch.empty(pair.stored_shape, dtype=dtype, device="meta")
                result = transform(pair.name, meta)
                problems.append(pair.mismatch(result.shape, ops.dtype_name(result.dtype)))
        raise_mismatches(problems)


def raise_mismatches(problems: Iterable[str | None]) -> None:
    """Raise a `MismatchError` that lists the problems, if there are any. None is skipped."""
    if listed := "".join(f"\n  {problem}" for problem in problems if problem):
        raise MismatchError(f"the checkpoint does not fit the module:{listed}")


def match_module(module: nn.Module, catalog: Catalog, selection: Selection) -> ModuleMatch:
    """Pair the selected tensors of a checkpoint with a module's tensors. Runs in a worker.

    Names, shapes and dtypes that do not fit are not errors here: `ModuleMatch.check` raises those.
    """
    found = find_slots(module)
    selector = Selector(selection.select, catalog.entries)
    stored = catalog.pick(selector, selection.slices, selection.rename)
    # tensorizer puts a dot before the names of the root module's own tensors.
    stored = apply_rename(stored, {f".{name}": name for name in found.slots})
    is_expected = _expected_name_filter(catalog, selection, selector)

    stored_extra = _stored_extra_state(catalog, selector, selection.rename)
    extra_state = {
        name: (owner, stored_extra[name])
        for name, owner in found.extra_state.items()
        if name in stored_extra
    }
    missing = [name for name in found.extra_state if name not in extra_state and is_expected(name)]
    unexpected = [
        name for name in stored if name not in found.slots and not _EXTRA_STATE_PREFIX.match(name)
    ]
    unexpected += [name for name in stored_extra if name not in extra_state]

    # If the checkpoint has several names of a tied tensor, the last one wins, as it does in torch.
    pairs = {
        slot: TensorPair(name, slot, *stored[name])
        for name, slot in found.slots.items()
        if name in stored
    }
    for pair in pairs.values():
        if problem := ops.why_unsupported(dtensor.local_tensor(pair.slot.tensor)):
            raise ValueError(f"the module's {pair.name!r} is {problem}, which cannot be filled")

    has_module_versions = getattr(catalog.tree, "_metadata", None) is not None
    still_meta = []
    for name, slot in found.slots.items():
        if slot in pairs or not is_expected(name):
            continue
        # torch takes a checkpoint without module versions to be older than this buffer.
        is_optional = name.rpartition(".")[2] == "num_batches_tracked" and not has_module_versions
        if slot.is_persistent and not is_optional:
            missing.append(name)
        elif slot.tensor.is_meta:
            still_meta.append(name)

    return ModuleMatch(
        module=module,
        slots=list(dict.fromkeys(found.slots.values())),
        pairs=list(pairs.values()),
        extra_state=extra_state,
        loaded=[name for name, slot in found.slots.items() if slot in pairs] + list(extra_state),
        missing=missing,
        unexpected=unexpected,
        still_meta=still_meta,
    )


def _expected_name_filter(
    catalog: Catalog, selection: Selection, selector: Selector
) -> Callable[[str], bool]:
    """Return a test of whether a name of the module counts as missing if it gets no value.

    A name that `select` leaves out does not count. But `select` applies to the checkpoint's names,
    which are not the module's if there is a `rename`. In that case a name counts unless it is the
    new name of a stored tensor that was left out.
    """
    if selection.rename is None:
        return selector
    deselected: set[str] = set()
    if selection.select is not None:
        for name in catalog.entries:
            with suppress(Exception):  # a rename function need not handle unselected names
                if not selector(name):
                    deselected.update(apply_rename({name: None}, selection.rename))
    return lambda name: name not in deselected


def _stored_extra_state(catalog: Catalog, selector: Selector, rename: Rename) -> dict[str, Tree]:
    """Return the selected `_extra_state` subtrees of the checkpoint, by their renamed names."""
    # The top-level keys are searched too, because extra state such as `{}` has no leaves.
    keys = catalog.tree if isinstance(catalog.tree, dict) else ()
    names = [*map(str, keys), *(name for name, _ in tree.leaves(catalog.tree))]
    prefixes = dict.fromkeys(found[0] for found in map(_EXTRA_STATE_PREFIX.match, names) if found)
    return apply_rename(tree.subtrees(catalog.tree, filter(selector, prefixes)), rename)
