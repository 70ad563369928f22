"""Which tensor of a checkpoint goes where in a module, and what does not fit."""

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
from aiotensor.modules.slots import Slot, survey
from aiotensor.pipeline.selection import (
    Catalog,
    Rename,
    Selection,
    Selector,
    did_you_mean,
    renamed,
)
from aiotensor.tensors import ops
from aiotensor.tensors.casting import can_cast

_EXTRA = re.compile(r"(.*?\.)??_extra_state(?=\.|$)")
_HINTS = 20  # each is a search


@dataclass(frozen=True, eq=False)
class Pair:
    name: str
    slot: Slot
    entry: TensorEntry
    ranges: Ranges | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape if self.ranges is None else tuple(map(len, self.ranges))

    @property
    def dtype(self) -> str:
        """The module's."""
        return ops.dtype_name(self.slot.tensor.dtype)

    def misfit(self, shape: Sequence[int], dtype: str) -> str | None:
        if tuple(shape) != (own := tuple(self.slot.tensor.shape)):
            return f"{self.name!r} has shape {tuple(shape)} in the checkpoint, {own} in the module"
        if not _is_castable(dtype, self.dtype):
            return f"{self.name!r} is {dtype} in the checkpoint, {self.dtype} in the module"
        return None


@cache
def _is_castable(stored: str, dtype: str) -> bool:
    return ("complex" not in stored or "complex" in dtype) and can_cast(stored, dtype)


@dataclass(frozen=True)
class Match:
    module: nn.Module
    slots: list[Slot]
    pairs: list[Pair]
    extra_state: dict[str, tuple[nn.Module, Tree]]
    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    left_meta: list[str]
    """Buffers that a checkpoint need not have, but that have no values without it."""

    def check(
        self, strict: bool, transformed: Callable[[str, torch.Tensor], torch.Tensor] | None
    ) -> None:
        problems = []
        if strict:
            for number, name in enumerate(self.missing):
                hint = did_you_mean(name, self.unexpected) if number < _HINTS else ""
                problems.append(f"{name!r} is missing from the checkpoint{hint}")
            problems += [f"{name!r} is not in the module" for name in self.unexpected]
        for pair in self.pairs:
            if not transformed:
                problems += filter(None, [pair.misfit(pair.shape, pair.entry.dtype)])
                continue
            # A transform that needs values fails here, and is checked when it has them.
            with suppress(Exception):
                dtype = ops.torch_dtype(pair.entry.dtype)
                trial = transformed(pair.name, torch.empty(pair.shape, dtype=dtype, device="meta"))
                problems += filter(None, [pair.misfit(trial.shape, ops.dtype_name(trial.dtype))])
        raise_any(problems)


def raise_any(problems: Iterable[str | None]) -> None:
    if listed := "".join(f"\n  {problem}" for problem in problems if problem):
        raise MismatchError(f"the checkpoint does not fit the module:{listed}")


def _extra_state_of(catalog: Catalog, selector: Selector, rename: Rename) -> dict[str, Tree]:
    keys = catalog.tree if isinstance(catalog.tree, dict) else ()
    names = [*map(str, keys), *(name for name, _ in tree.leaves(catalog.tree))]
    starts = dict.fromkeys(found[0] for found in map(_EXTRA.match, names) if found)
    return renamed(
        {name: tree.subtree(catalog.tree, name) for name in filter(selector, starts)}, rename
    )


def match(module: nn.Module, catalog: Catalog, selection: Selection) -> Match:
    select, slices, rename = selection.select, selection.slices, selection.rename
    found = survey(module)
    selector = Selector(select, catalog.entries)
    # tensorizer puts a dot before the names of a module's own tensors.
    picks = renamed(
        catalog.pick(selector, slices, rename), {f".{name}": name for name in found.slots}
    )

    deselected: set[str] = set()
    for name in catalog.entries if select is not None and rename is not None else ():
        with suppress(Exception):  # the function need not know names that were not selected
            deselected |= set() if selector(name) else set(renamed({name: None}, rename))

    def is_expected(name: str) -> bool:
        # `select` speaks of the checkpoint's names, which after a rename are not the module's.
        return selector(name) if rename is None else name not in deselected

    stored_extra = _extra_state_of(catalog, selector, rename)
    extra_state = {
        n: (owner, stored_extra[n]) for n, owner in found.extra_state.items() if n in stored_extra
    }
    missing = [name for name in found.extra_state if name not in extra_state and is_expected(name)]
    unexpected = [name for name in picks if name not in found.slots and not _EXTRA.match(name)]
    unexpected += [name for name in stored_extra if name not in extra_state]
    # As in torch, the last of several tied names wins.
    pairs = {
        slot: Pair(name, slot, *picks[name]) for name, slot in found.slots.items() if name in picks
    }
    for pair in pairs.values():
        if problem := ops.why_unsupported(dtensor.local_part(pair.slot.tensor)):
            raise ValueError(f"the module's {pair.name!r} is {problem}, which cannot be filled")
    has_versions = getattr(catalog.tree, "_metadata", None) is not None
    left_meta = []
    for name, slot in found.slots.items():
        if slot in pairs or not is_expected(name):
            continue
        # torch lets this one pass as well, in checkpoints that do not say they are recent.
        is_optional = name.rpartition(".")[2] == "num_batches_tracked" and not has_versions
        if slot.is_persistent and not is_optional:
            missing.append(name)
        elif slot.tensor.is_meta:
            left_meta.append(name)
    loaded = [name for name, slot in found.slots.items() if slot in pairs] + list(extra_state)
    slots = list(dict.fromkeys(found.slots.values()))
    return Match(
        module, slots, [*pairs.values()], extra_state, loaded, missing, unexpected, left_meta
    )
