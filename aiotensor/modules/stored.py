"""Presents a checkpoint as the state dict of one module, from its manifest alone.

Tensors are known by their flat names. A state dict can also have values that are not one dense
tensor: extra state, a sparse tensor, a metric's list of tensors, a dtype. Those are kept whole.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from aiotensor.format import tree
from aiotensor.format.composite import Composite, Opaque
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.modules.slots import EXTRA_STATE, ModuleSlots, Submodule
from aiotensor.modules.wrappers import find_translation
from aiotensor.pipeline.selection import Catalog, Selection, Selector, apply_rename
from aiotensor.pipeline.skipped import warn_of

# Matches a flat name up to and including its first "_extra_state" component.
_EXTRA_STATE_PREFIX = re.compile(rf"(.*?\.)??{EXTRA_STATE}(?=\.|$)")


class StoredState:
    """The selected values of a checkpoint, by their names after `rename` and `translation`."""

    def __init__(self, catalog: Catalog, selection: Selection, found: ModuleSlots) -> None:
        self._catalog, self._selection, self._found = catalog, selection, found
        self._selector = Selector(selection.select, catalog.entries)
        picked = catalog.pick(self._selector, selection.slices, None)
        origins = apply_rename({name: name for name in picked}, selection.rename)
        if any(name.startswith(".") for name in origins):
            # tensorizer puts a dot before the names of the root module's own tensors.
            origins = apply_rename(origins, {f".{name}": name for name in found.slots})
        self._extra_roots = self._find_extra_state()
        extra_state = apply_rename(tree.subtrees(catalog.tree, self._extra_roots), selection.rename)
        # The tensors that `select` leaves out also show which levels are wrappers.
        all_names = catalog.entries if selection.rename is None else origins
        self.translation = find_translation({*all_names, *extra_state}, found)
        """Adds and removes the levels of wrappers such as `torch.compile`, after `rename`."""
        self._origins = origins
        if self.translation:
            origins = apply_rename(origins, self.translation.to_module)
            extra_state = apply_rename(extra_state, self.translation.to_module)
        self._new_names = {old: new for new, old in origins.items()}
        self.tensors = {new: picked[old] for new, old in origins.items() if not _is_extra(new)}
        """Every dense tensor outside extra state, including those inside `whole_values`."""
        self.extra_state = extra_state
        self._old_names: dict[str, str] = {}
        self.whole_values: dict[str, Tree] = dict(self._other_values("", catalog.tree))
        """The other values. Call `take_whole` before using one."""
        # Unlike a flat view, a module can be given the whole values.
        warn_of(
            replace(group, names=names)
            for group in catalog.left_out(self._selector)
            if (names := [name for name in group.names if not self._is_whole(name)])
            or not group.names
        )
        self.dataless = self._remove_dataless()
        """The names whose tensors were on the meta device when they were saved."""

    def _is_whole(self, name: str) -> bool:
        """Return whether a stored name is in extra state, or in a value that a module takes."""
        while name and name not in self._taken_whole:
            name = name.rpartition(".")[0]
        return bool(name)

    @cached_property
    def _taken_whole(self) -> set[str]:
        wanted = (
            old
            for new, old in self._old_names.items()
            if new in self._found or is_tensor_value(self.whole_values[new])
        )
        return {*wanted, *self._extra_roots}

    def take_whole(self, name: str) -> Tree:
        """Remove and return one of `whole_values`. The tensors inside it leave `tensors`."""
        value = self.whole_values.pop(name)
        for inner, _ in tree.leaves({self._old_names[name]: value}):
            if inner in self._new_names:
                self.tensors.pop(self._new_names[inner], None)
        return value

    def is_expected(self, name: str) -> bool:
        """Return whether a name of the module counts as missing if it gets no value.

        A name that `select` leaves out does not count. But `select` applies to the checkpoint's
        names, which are not the module's if there is a `rename`. In that case a name counts unless
        it is the new name of a stored tensor that was left out.
        """
        if self._selection.rename is None:
            return self._selector(self.translation.to_stored(name))
        return name not in self._deselected

    def metadata_of(self, submodule: Submodule) -> dict[str, Any]:
        """Return what `state_dict` recorded about a submodule, such as its version."""
        path = self.translation.to_stored(submodule.path)
        own = self._recorded.get(self._old_paths.get(path, path))
        # The second key is a request of an earlier `load_state_dict`, and says nothing of the file.
        own = dict(own) if isinstance(own, dict) else {}
        own.pop("assign_to_params_buffers", None)
        return own

    @cached_property
    def _recorded(self) -> dict[str, Tree]:
        return dict(_metadata_by_path("", self._catalog.tree))

    @cached_property
    def _old_paths(self) -> dict[str, str]:
        """The stored path of each submodule that `rename` moves, as its tensors' names show it."""
        paths: dict[str, str] = {}
        for new, old in self._origins.items():
            while old != new and old and new:
                (old, _, old_leaf), (new, _, new_leaf) = old.rpartition("."), new.rpartition(".")
                if old_leaf != new_leaf or new in paths:
                    break
                paths[new] = old
        return paths

    @cached_property
    def _deselected(self) -> set[str | None]:
        names = self._catalog.entries.keys() - self._new_names.keys()
        return set(map(self._renamed, names))

    def _renamed(self, name: str) -> str | None:
        """Apply `rename`, which need not handle any name but those of the selected tensors."""
        with suppress(Exception):
            [new] = apply_rename({name: None}, self._selection.rename)
            return self.translation.to_module(new)
        return None

    def _find_extra_state(self) -> list[str]:
        # The top-level keys are searched too, because extra state such as `{}` has no leaves.
        structure = self._catalog.tree
        keys = structure if isinstance(structure, dict) else ()
        names = [*map(str, keys), *(name for name, _ in tree.leaves(structure))]
        matches = (_EXTRA_STATE_PREFIX.match(name) for name in names if EXTRA_STATE in name)
        return list(filter(self._selector, dict.fromkeys(match[0] for match in matches if match)))

    def _other_values(self, prefix: str, node: Tree) -> Iterator[tuple[str, Tree]]:
        for key, child in _members(node):
            if isinstance(child, TensorEntry) or _is_extra(old := f"{prefix}{key}"):
                continue
            new = self._renamed(old)
            if _members(child) and self._is_a_level_of_names(new):
                yield from self._other_values(f"{old}.", child)
            elif new is not None and self._is_selected(old, child):
                self._old_names[new] = old
                yield new, child

    def _is_a_level_of_names(self, name: str | None) -> bool:
        """Tell a container that nests the module's names from one that is a value itself."""
        if name is not None and name in self._found:
            return False
        if name == "" and self.translation:  # the level of a wrapper around the whole model
            return True
        return self._selection.rename is not None or f"{name}." in self._found.by_prefix

    def _is_selected(self, name: str, value: Tree) -> bool:
        if any(inner in self._new_names for inner, _ in tree.leaves({name: value})):
            return True
        with suppress(Exception):  # a function need not handle any name but those of tensors
            return self._selector(name)
        return False

    def _remove_dataless(self) -> list[str]:
        names = []
        for name, value in list(self.whole_values.items()):
            if name in self._found and _has_meta_tensor(value):
                self.take_whole(name)
                names.append(name)
        names += [name for name, value in self.extra_state.items() if _has_meta_tensor(value)]
        names += [name for name, (entry, _) in self.tensors.items() if entry.is_meta]
        for name in names:
            self.tensors.pop(name, None)
            self.extra_state.pop(name, None)
        return names


def _is_extra(name: str) -> bool:
    return EXTRA_STATE in name and _EXTRA_STATE_PREFIX.match(name) is not None


def _members(node: Tree) -> list[tuple[object, Tree]]:
    if isinstance(node, Opaque) and node.has_tensors:
        node = node.parts
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _metadata_by_path(prefix: str, node: Tree) -> Iterator[tuple[str, Tree]]:
    """Yield the `_metadata` entries of all the state dicts in a tree, by flat name."""
    if isinstance(recorded := getattr(node, "_metadata", None), dict):
        for path, entry in recorded.items():
            yield f"{prefix}{path}".removesuffix("."), entry
    for key, child in _members(node):
        if not isinstance(child, TensorEntry):
            yield from _metadata_by_path(f"{prefix}{key}.", child)


def _has_meta_tensor(value: Tree) -> bool:
    return any(isinstance(leaf, TensorEntry) and leaf.is_meta for _, leaf in tree.leaves(value))


def is_tensor_value(value: Tree) -> bool:
    """Return whether a whole value is one tensor, such as a sparse one."""
    return isinstance(value, Composite) and value.is_tensor
