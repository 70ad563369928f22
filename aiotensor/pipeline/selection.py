"""Choosing tensors by flat name: the options `root`, `select`, `slices` and `rename`.

A tensor's flat name is its path in the saved tree, joined with dots. The options are applied in
the order above. Everything here works on the manifest, and reads no tensor data.
"""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from aiotensor.format import torchao, tree
from aiotensor.format.manifest import Manifest, Skipped, TensorEntry, TensorInfo, Tree
from aiotensor.format.view import Ranges
from aiotensor.pipeline import skipped
from aiotensor.pipeline.patterns import Pattern, PatternSet

T = TypeVar("T")

Select: TypeAlias = (
    str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | Callable[[str], object] | None
)
Index: TypeAlias = slice | tuple[slice | EllipsisType, ...] | None
Slices: TypeAlias = Mapping[str, Index] | Callable[[str, TensorInfo], Index] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None
SelectedTensors: TypeAlias = dict[str, tuple[TensorEntry, Ranges | None]]
"""Maps each name, after renaming, to its entry and its slice. None means the whole tensor."""

# Fuzzy matching is slow, and a file can have very many names or very long ones.
_MAX_HINT_CANDIDATES = 2000
_MAX_HINT_LENGTH = 500


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """Return a suffix for an error message that suggests the closest of `names`, or ""."""
    searched = islice(names, _MAX_HINT_CANDIDATES)
    candidates = [other for other in searched if len(other) < _MAX_HINT_LENGTH]
    close = difflib.get_close_matches(name[:_MAX_HINT_LENGTH], candidates, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


class Selector:
    """The `select` option, as a predicate on names.

    A string that is one of `names` selects only that name, and any other string is a glob. A glob
    or a compiled pattern that matches none of `names` raises `ValueError`.
    """

    def __init__(self, select: Select, names: Collection[str]) -> None:
        self._exact: set[str] = set()
        self._matches: Callable[[str], object]
        self.is_everything = select is None
        self.is_exact = False
        """True if `select` has only names of tensors, and no patterns."""
        if select is None or callable(select):
            self._matches = select or (lambda name: True)
            return
        is_several = isinstance(select, Iterable) and not isinstance(select, str | bytes)
        patterns: list[Pattern] = []
        for item in select if is_several else [select]:  # type: ignore[union-attr]
            if not isinstance(item, str | re.Pattern):
                raise TypeError(
                    "select takes names, globs, compiled patterns or a function of a name"
                )
            if isinstance(item, str) and item in names:
                self._exact.add(item)
            else:
                patterns.append(item)
        pattern_set = PatternSet(patterns, names)
        if pattern_set.unmatched:
            pattern = pattern_set.unmatched[0]
            hint = did_you_mean(pattern, names) if isinstance(pattern, str) else ""
            raise ValueError(f"select={pattern!r} matches no tensor{hint}")
        self._matches, self.is_exact = pattern_set.matches, not patterns

    def __call__(self, name: str) -> bool:
        return name in self._exact or bool(self._matches(name))

    def would_select(self, name: str) -> bool:
        """Test a name that is not a tensor's, and that a `select` function may not expect."""
        with suppress(Exception):
            return self(name)
        return False


def apply_rename(values: dict[str, T], rename: Rename) -> dict[str, T]:
    """Return `values` with `rename` applied to its keys. Raises `ValueError` on a collision."""
    if rename is None:
        return values
    if not isinstance(rename, Mapping) and not callable(rename):
        raise TypeError("rename must be a mapping of names, or a function of a name")
    origins: dict[str, str] = {}
    for name in values:
        new = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
        if not isinstance(new, str):
            raise TypeError(f"rename gave {type(new).__name__} for {name!r}, not a name")
        if origins.setdefault(new, name) != name:
            raise ValueError(f"rename gives both {origins[new]!r} and {name!r} the name {new!r}")
    return {new: values[name] for new, name in origins.items()}


def ranges_for(name: str, shape: tuple[int, ...], index: object) -> Ranges | None:
    """Convert a tuple of slices to one range for each dimension of `shape`.

    Returns None if the index covers the whole tensor. `name` is used only in messages.
    """
    if index is None:
        return None
    slices: list[Any] = list(index) if isinstance(index, tuple) else [index]
    if any(not isinstance(item, slice) and item is not ... for item in slices):
        raise TypeError(
            f"the index for {name!r} must be a tuple of slices; for row n, slice(n, n + 1)"
        )
    # Replace the ellipsis with full slices. Without an ellipsis, the full slices go at the end.
    ellipsis_at = slices.index(...) if ... in slices else len(slices)
    del slices[ellipsis_at : ellipsis_at + 1]
    if len(slices) > len(shape) or ... in slices:
        raise ValueError(f"the index for {name!r} has more dimensions than its shape {shape}")
    slices[ellipsis_at:ellipsis_at] = [slice(None)] * (len(shape) - len(slices))
    ranges = tuple(range(length)[item] for length, item in zip(shape, slices, strict=True))
    if any(taken.step < 0 for taken in ranges):
        raise ValueError(f"the index for {name!r} has a negative step")
    return None if tuple(map(len, ranges)) == shape else ranges


@dataclass(frozen=True)
class Selection:
    """The options that choose, slice and rename tensors."""

    select: Select = None
    slices: Slices = None
    rename: Rename = None
    flat: bool = False

    @property
    def is_flat(self) -> bool:
        """True if the result is `{name: tensor}` rather than the saved tree."""
        options = (self.select, self.slices, self.rename)
        return self.flat or any(option is not None for option in options)


class Catalog:
    """A checkpoint's tree below `root`, with its tensors looked up by flat name."""

    def __init__(self, structure: Tree, root: str | None, u16_as_bfloat16: bool) -> None:
        if u16_as_bfloat16:
            structure = tree.replace_leaves(structure, TensorEntry, partial(_as_bfloat16, {}))
        self.tree = tree.subtree(structure, root) if root else structure
        self.has_torchao_parts = False
        self._ambiguous: set[str] = set()  # flat names that several different tensors have
        self._skipped: list[Skipped] = []  # the named tensors below `root` that the tree lacks
        self._omitted: list[Skipped] = []  # unreadable weights, which may be below any root

    @classmethod
    def of(cls, manifest: Manifest, root: str | None, u16_as_bfloat16: bool) -> "Catalog":
        """Return the catalog of a checkpoint that has just been opened.

        This warns about bytes that the format does not explain, since those concern every call.
        """
        skipped.warn_of(group for group in manifest.skipped if not group.names)
        structure = manifest.tree
        if root and root in manifest.extra_roots:
            structure, root = manifest.extra_roots[root], None
        catalog = cls(structure, root, u16_as_bfloat16)
        catalog.has_torchao_parts = manifest.has_torchao_parts
        catalog._skipped = list(skipped.below_root(manifest.skipped, root))
        catalog._omitted = list(skipped.omitted_from(manifest))
        return catalog

    def with_tree(self, structure: Tree) -> "Catalog":
        """Return a catalog of the same checkpoint, whose tensors are arranged as `structure`."""
        catalog = Catalog(structure, None, False)
        catalog._skipped, catalog._omitted = self._skipped, self._omitted
        return catalog

    def left_out(self, selector: Selector | None = None) -> list[Skipped]:
        """Describe the tensors of the file that a call will not get.

        A call that returns tensors by flat name passes its `selector`, and one that returns the
        tree does not.
        """
        if selector and selector.is_exact:
            return []

        def is_wanted(name: str) -> bool:
            return name not in self.entries and (not selector or selector.would_select(name))

        groups = [*self._skipped, *(skipped.lost_by_flattening(self.tree) if selector else ())]
        if selector and self.has_torchao_parts:
            groups.append(self._weights_without_parts(selector))
        return [*skipped.narrowed(groups, is_wanted), *self._omitted]

    def _weights_without_parts(self, selector: Selector) -> Skipped:
        """Describe the quantized weights of which `selector` takes no part."""
        names = [
            name
            for name, weight in torchao.find_weights(self.entries).items()
            if not any(map(selector.would_select, weight.keys.values()))
        ]
        advice = "this call sees only their parts, so select those too, as with '*_weight_*'"
        return Skipped("the quantized weights", advice, names)

    @cached_property
    def entries(self) -> dict[str, TensorEntry]:
        """Every tensor by its flat name. An ambiguous name maps to the first tensor that has it."""
        entries: dict[str, TensorEntry] = {}
        for name, leaf in tree.leaves(self.tree):
            if isinstance(leaf, TensorEntry) and entries.setdefault(name, leaf) is not leaf:
                self._ambiguous.add(name)
        return entries

    def entry(self, name: str) -> TensorEntry:
        """Return the tensor called `name`. Raises `ValueError` if that is unknown or ambiguous."""
        if name not in self.entries:
            raise ValueError(f"no tensor is named {name!r}{did_you_mean(name, self.entries)}")
        if name in self._ambiguous:
            raise ValueError(f"several tensors have the flat name {name!r}; load the tree instead")
        return self.entries[name]

    def select(self, select: Select) -> dict[str, TensorEntry]:
        """Return the tensors that `select` matches, in the checkpoint's order."""
        selector = select if isinstance(select, Selector) else Selector(select, self.entries)
        names = self.entries if selector.is_everything else filter(selector, self.entries)
        return {name: self.entry(name) for name in names}

    def pick(self, select: Select, slices: Slices, rename: Rename) -> SelectedTensors:
        """Apply `select`, `slices` and `rename`, in that order."""
        if isinstance(slices, Mapping):
            for name in slices:
                self.entry(name)  # raises if the name is unknown
        elif slices is not None and not callable(slices):
            raise TypeError("slices must map names to indexes, or be a function of name and info")
        selected: SelectedTensors = {}
        for name, entry in self.select(select).items():
            if callable(slices):
                index = slices(name, TensorInfo.of(entry))
            else:
                index = slices.get(name) if slices else None
            selected[name] = entry, ranges_for(name, entry.shape, index)
        return apply_rename(selected, rename)


def _as_bfloat16(seen: dict[TensorEntry, TensorEntry], _: str, entry: TensorEntry) -> TensorEntry:
    """Relabel a uint16 entry as bfloat16. `seen` keeps tied tensors as one entry."""
    if entry.dtype != "uint16":
        return entry
    return seen.setdefault(entry, replace(entry, dtype="bfloat16"))
