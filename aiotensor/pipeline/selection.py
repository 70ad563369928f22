"""The flat names of a checkpoint's tensors: the options `root`, `select`, `slices` and `rename`."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import islice
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry, TensorInfo, Tree
from aiotensor.format.view import Ranges

T = TypeVar("T")

Select: TypeAlias = (
    str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | Callable[[str], object] | None
)
Index: TypeAlias = slice | tuple[slice | EllipsisType, ...] | None
Slices: TypeAlias = Mapping[str, Index] | Callable[[str, TensorInfo], Index] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None
SelectedTensors: TypeAlias = dict[str, tuple[TensorEntry, Ranges | None]]

_NAMES_SEARCHED_FOR_A_HINT = 2000


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A hint to end a message with, or nothing."""
    candidates = [other for other in islice(names, _NAMES_SEARCHED_FOR_A_HINT) if len(other) < 500]
    close = difflib.get_close_matches(name[:500], candidates, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


class Selector:
    """The `select` option, as a predicate on names. Each pattern must match one of `names`."""

    def __init__(self, select: Select, names: Collection[str]) -> None:
        self._exact: set[str] = set()
        self._tests: list[Callable[[str], object]] = []
        if select is None or callable(select):
            self._tests.append(select or (lambda name: True))
            return
        is_several = isinstance(select, Iterable) and not isinstance(select, str | bytes)
        for pattern in select if is_several else [select]:  # type: ignore[union-attr]
            self._add(pattern, names)

    def _add(self, pattern: object, names: Collection[str]) -> None:
        if isinstance(pattern, re.Pattern):
            self._tests.append(pattern.fullmatch)
        elif not isinstance(pattern, str):
            raise TypeError("select takes names, globs, compiled patterns or a function of a name")
        elif pattern in names:
            return self._exact.add(pattern)
        else:
            self._tests.append(lambda name: fnmatchcase(name, pattern))
        if not any(map(self._tests[-1], names)):
            hint = did_you_mean(pattern, names) if isinstance(pattern, str) else ""
            raise ValueError(f"select={pattern!r} matches no tensor{hint}")

    def __call__(self, name: str) -> bool:
        return name in self._exact or any(test(name) for test in self._tests)


def renamed(values: dict[str, T], rename: Rename) -> dict[str, T]:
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
    """None if the index takes everything."""
    if index is None:
        return None
    slices: list[Any] = list(index) if isinstance(index, tuple) else [index]
    if any(not isinstance(one, slice) and one is not ... for one in slices):
        raise TypeError(
            f"the index for {name!r} must be a tuple of slices; for row n, slice(n, n + 1)"
        )
    at = slices.index(...) if ... in slices else len(slices)
    del slices[at : at + 1]
    if len(slices) > len(shape) or ... in slices:
        raise ValueError(f"the index for {name!r} has more dimensions than its shape {shape}")
    slices[at:at] = [slice(None)] * (len(shape) - len(slices))
    ranges = tuple(range(length)[one] for length, one in zip(shape, slices, strict=True))
    if any(taken.step < 0 for taken in ranges):
        raise ValueError(f"the index for {name!r} has a negative step")
    return None if tuple(map(len, ranges)) == shape else ranges


@dataclass(frozen=True)
class Selection:
    """The options that choose tensors by name and cut them."""

    select: Select = None
    slices: Slices = None
    rename: Rename = None
    flat: bool = False

    @property
    def is_flat(self) -> bool:
        """True if the result is `{name: tensor}` rather than the saved tree."""
        return self.flat or any(o is not None for o in (self.select, self.slices, self.rename))


class Catalog:
    def __init__(self, structure: Tree, root: str | None, u16_as_bfloat16: bool) -> None:
        if u16_as_bfloat16:
            structure = tree.replace_leaves(structure, TensorEntry, partial(_as_bfloat16, {}))
        self.tree = tree.subtree(structure, root) if root else structure
        self._ambiguous: set[str] = set()

    @cached_property
    def entries(self) -> dict[str, TensorEntry]:
        entries: dict[str, TensorEntry] = {}
        for name, leaf in tree.leaves(self.tree):
            if isinstance(leaf, TensorEntry) and entries.setdefault(name, leaf) is not leaf:
                self._ambiguous.add(name)
        return entries

    def entry(self, name: str) -> TensorEntry:
        if name not in self.entries:
            raise ValueError(f"no tensor is named {name!r}{did_you_mean(name, self.entries)}")
        if name in self._ambiguous:
            raise ValueError(f"several tensors have the flat name {name!r}; load the tree instead")
        return self.entries[name]

    def select(self, select: Select) -> dict[str, TensorEntry]:
        """The chosen tensors, in the checkpoint's order."""
        names = (
            self.entries if select is None else filter(Selector(select, self.entries), self.entries)
        )
        return {name: self.entry(name) for name in names}

    def pick(self, select: Select, slices: Slices, rename: Rename) -> SelectedTensors:
        if isinstance(slices, Mapping):
            for name in slices:
                self.entry(name)
        elif slices is not None and not callable(slices):
            raise TypeError("slices must map names to indexes, or be a function of name and info")
        picks: SelectedTensors = {}
        for name, entry in self.select(select).items():
            if callable(slices):
                index = slices(name, TensorInfo.of(entry))
            else:
                index = slices.get(name) if slices else None
            picks[name] = entry, ranges_for(name, entry.shape, index)
        return renamed(picks, rename)


def _as_bfloat16(seen: dict[TensorEntry, TensorEntry], _: str, entry: TensorEntry) -> TensorEntry:
    if entry.dtype != "uint16":
        return entry
    return seen.setdefault(entry, replace(entry, dtype="bfloat16"))
