"""The flat names of a checkpoint's tensors: the `root` and `select` options."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice

from aiotensor._options import Select
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry, Tree

_NAMES_SEARCHED_FOR_A_HINT = 2000


def near_miss(name: str, names: Iterable[str]) -> str:
    """A hint to end a message with, or nothing."""
    candidates = [other for other in islice(names, _NAMES_SEARCHED_FOR_A_HINT) if len(other) < 500]
    close = difflib.get_close_matches(name[:500], candidates, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


class Catalog:
    def __init__(self, structure: Tree, root: str | None) -> None:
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
            raise ValueError(f"no tensor is named {name!r}{near_miss(name, self.entries)}")
        if name in self._ambiguous:
            raise ValueError(f"several tensors have the flat name {name!r}; load the tree instead")
        return self.entries[name]

    def select(self, select: Select) -> dict[str, TensorEntry]:
        """The chosen tensors, in the checkpoint's order."""
        if select is None:
            names: Iterable[str] = self.entries
        elif callable(select):
            names = filter(select, self.entries)
        else:
            is_several = isinstance(select, Iterable) and not isinstance(select, str | bytes)
            patterns = select if is_several else [select]
            chosen = {name for pattern in patterns for name in self._matches(pattern)}  # type: ignore[union-attr]
            names = filter(chosen.__contains__, self.entries)
        return {name: self.entry(name) for name in names}

    def _matches(self, pattern: object) -> list[str]:
        if isinstance(pattern, re.Pattern):
            names, hint = [name for name in self.entries if pattern.fullmatch(name)], ""
        elif not isinstance(pattern, str):
            raise TypeError("select takes names, globs, compiled patterns or a function of a name")
        elif pattern in self.entries:
            return [pattern]
        else:
            names = [name for name in self.entries if fnmatchcase(name, pattern)]
            hint = "" if names else near_miss(pattern, self.entries)
        if not names:
            raise ValueError(f"select={pattern!r} matches no tensor{hint}")
        return names
