"""Translates names between a model and its twin in `torch.compile`, DDP or `DataParallel`.

Each wrapper adds a level to the names below it: `_orig_mod` or `module`. In the module, a wrapper
is known by its type. In the checkpoint there are only names, so a level counts as a wrapper's if
it has such a name and nothing beside it.

Names are translated only if that pairs more of them, and only if they cannot mean anything else:

- If the model has a submodule of its own with a wrapper's name, or if a name that fits as it is
  would go elsewhere, the translated names must be exactly those of the module.
- Loading code that may deal with wrappers itself gets the names as they are stored.
"""

import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import nn

from aiotensor.modules import hooks
from aiotensor.modules.slots import ModuleSlots

_COMPILED, _PARALLEL = "_orig_mod", "module"
_MAX_NESTED_WRAPPERS = 8
_MAX_PREFIX_CHARS = 2000  # trying every prefix of a longer name would take quadratic time

_Levels: TypeAlias = dict[str, "_Levels"]
"""Names as a trie of their components."""


@dataclass
class Translation:
    """The prefixes that stand for one submodule in the checkpoint and in the module."""

    module_prefixes: dict[str, str] = field(default_factory=dict)
    stored_prefixes: dict[str, str] = field(default_factory=dict)

    def to_module(self, name: str) -> str:
        return _replace_prefix(name, self.module_prefixes)

    def to_stored(self, name: str) -> str:
        return _replace_prefix(name, self.stored_prefixes)

    def __bool__(self) -> bool:
        return bool(self.module_prefixes)


def _replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    """Replace the longest of `prefixes` in the name of a value or the path of a submodule."""
    if not prefixes:
        return name
    dotted = f"{name}." if name else ""
    end = dotted.rfind(".", 0, _MAX_PREFIX_CHARS) + 1
    while end and dotted[:end] not in prefixes:
        end = dotted.rfind(".", 0, end - 1) + 1
    return (prefixes.get(dotted[:end], "") + dotted[end:])[:-1]


def find_translation(names: Collection[str], found: ModuleSlots) -> Translation:
    """Return how the stored `names` become the module's. It is empty if they stay as they are."""
    own_names = [*found.slots, *found.extra_state, *found.derived]
    if all(name in found for name in names) or not any(
        f"{_COMPILED}." in name or f"{_PARALLEL}." in name for name in (*names, *own_names)
    ):
        return Translation()
    aligner = _Aligner(found)
    aligner.align(_levels_of(names), "", _levels_of(own_names), "")
    translation = aligner.translation
    new_names = {name: translation.to_module(name) for name in names}
    fit_before = {name for name in names if _is_known(name, found)}
    fit_after = {name for name in names if _is_known(new_names[name], found)}
    if len(fit_after) <= len(fit_before) or _handles_wrappers(found, aligner.changed):
        return Translation()
    if _has_namesake(found) or any(new_names[name] != name for name in fit_before):
        is_exact = len(fit_after) == len(new_names) and _fills(new_names.values(), found)
        return translation if is_exact else Translation()
    return translation


class _Aligner:
    """Walks the stored names and the module's side by side, and steps over the wrappers of each."""

    def __init__(self, found: ModuleSlots) -> None:
        self._found = found
        self.translation = Translation()
        self.changed: list[str] = []
        """The module's prefix at each place where the two sides have different wrappers."""

    def align(self, stored: _Levels, stored_prefix: str, own: _Levels, prefix: str) -> None:
        stored_levels = own_levels = ""
        for level in _chain(own):
            if level != self._wrapper_level_at(prefix + own_levels):
                break
            own, own_levels = own[level], f"{own_levels}{level}."
        chain = _chain(stored)
        kept = self._namesakes(own, prefix + own_levels)
        for position, level in enumerate(chain):
            if level in own and chain[position:].count(level) <= kept.count(level):
                break
            stored, stored_levels = stored[level], f"{stored_levels}{level}."
        if stored_levels != own_levels:
            self.changed.append(prefix)
        stored_prefix, prefix = stored_prefix + stored_levels, prefix + own_levels
        if stored_levels or own_levels:
            self.translation.module_prefixes[stored_prefix] = prefix
            self.translation.stored_prefixes[prefix] = stored_prefix
        for level, below in stored.items():
            if below and own.get(level):
                self.align(below, f"{stored_prefix}{level}.", own[level], f"{prefix}{level}.")

    def _wrapper_level_at(self, prefix: str) -> str | None:
        submodule = self._found.by_prefix.get(prefix)
        return _wrapper_level(submodule.module) if submodule else None

    def _namesakes(self, own: _Levels, prefix: str) -> list[str]:
        """Return the next levels of the module that look like wrappers, but are its own."""
        levels = []
        for level in _chain(own):
            if level != self._wrapper_level_at(prefix):
                levels.append(level)
            prefix += f"{level}."
        return levels


def _wrapper_level(module: nn.Module) -> str | None:
    """Return the level that `module` adds to names, or None if it is not a wrapper."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _PARALLEL
    # Importing the compiler takes seconds, and nothing is compiled unless it has been imported.
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return _COMPILED if isinstance(module, compiled) else None


def _levels_of(names: Iterable[str]) -> _Levels:
    top: _Levels = {}
    for name in names:
        levels = top
        for component in name.split("."):
            levels = levels.setdefault(component, {})
    return top


def _chain(levels: _Levels) -> list[str]:
    """Return the leading levels that have a wrapper's name, and that all names go through."""
    chain: list[str] = []
    while len(levels) == 1 and len(chain) < _MAX_NESTED_WRAPPERS:
        [(level, levels)] = levels.items()
        if level not in (_COMPILED, _PARALLEL) or not levels:
            break
        chain.append(level)
    return chain


def _has_namesake(found: ModuleSlots) -> bool:
    """Return whether a submodule has a wrapper's name, although its parent is not a wrapper."""
    return any(
        level in parent.module._modules and level != _wrapper_level(parent.module)
        for parent in found.submodules
        for level in (_COMPILED, _PARALLEL)
    )


def _is_known(name: str, found: ModuleSlots) -> bool:
    """Return whether `name` is a value of the module, or a tensor inside such a value."""
    return any(outer in found for outer in _outer_names(name))


def _outer_names(name: str) -> Iterator[str]:
    name = name[:_MAX_PREFIX_CHARS]
    while name:
        yield name
        name = name.rpartition(".")[0]


def _fills(names: Iterable[str], found: ModuleSlots) -> bool:
    """Return whether `names` include every tensor that the module needs."""
    filled = {found.slots.get(outer) for name in names for outer in _outer_names(name)}
    return all(
        slot in filled or not slot.is_persistent or name.endswith("num_batches_tracked")
        for name, slot in found.slots.items()
    )


def _handles_wrappers(found: ModuleSlots, changed: list[str]) -> bool:
    """Return whether code that sees the `changed` prefixes may count on their stored names."""
    if hooks.overrides_load_state_dict(found.submodules[0].module):
        return True
    above = {"", *(f"{outer}." for prefix in changed for outer in _outer_names(prefix[:-1]))}
    return any(
        hooks.mentions(submodule.module, (_COMPILED, f"{_PARALLEL}."))
        for submodule in found.submodules
        if submodule.prefix in above
    )
