"""Works out which shards of a JSON index a call needs, from the names in the index alone.

A JSON index has no shapes, so its shards must be chosen before there is a manifest to select from.
The choice errs on the side of opening: the real selection, made afterwards from the tensors of the
opened shards, must give the same result and the same errors as if all of them were open.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from aiotensor.pipeline.selection import Select, Selector, Slices

_WILDCARD = re.compile(r"[*?[]")
_PART_KEY = re.compile(r"(^|\.)_[^._]*_[^.]*$")


class Wanted:
    """The tensors that a call will read. By default, that is everything below `root`.

    The caller must go on to use `self.select` in place of its own `select`, which may be an
    iterator that can be used only once, or a function that expects to see each name once.
    """

    def __init__(self, select: Select = None, slices: Slices = None) -> None:
        if callable(select):
            function = select
            select = cache(lambda name: function(name))  # the function need not be hashable
        elif isinstance(select, Iterable) and not isinstance(select, str | bytes):
            select = list(select)
        self.select: Select = select
        # A name in `slices` must exist, even if it is not selected.
        self._sliced = list(slices) if isinstance(slices, Mapping) else []

    def shards(self, weight_map: Mapping[str, str], root: str | None) -> list[str]:
        """Return the names of the shards to open. There is at least one. Runs in a worker."""
        prefix = f"{root}." if root else ""
        # A key of the index may name a whole subtree, which may contain the root.
        around_root = {file for key, file in weight_map.items() if prefix.startswith(f"{key}.")}
        below_root = {
            key.removeprefix(prefix): file
            for key, file in weight_map.items()
            if key.startswith(prefix)
        }
        if self.select is None or around_root:
            files = around_root | set(below_root.values())
        else:
            # If nothing is selected, one shard still has to tell the format.
            files = self._selected_shards(below_root) or set(list(below_root.values())[:1])
        return sorted(files or set(weight_map.values()))

    def _selected_shards(self, files: Mapping[str, str]) -> set[str]:
        # Only in safetensors is every key certain to be a tensor, and not a subtree of tensors.
        is_flat = all(file.endswith(".safetensors") for file in files.values())
        patterns = self.select if isinstance(self.select, list) else [self.select]
        if not is_flat and not all(isinstance(pattern, str) for pattern in patterns):
            return set(files.values())
        try:
            is_selected = Selector(self.select, files)
        except ValueError:  # a pattern matches no key, so it may match inside a subtree
            return set(files.values())
        if not all(name in files for name in self._sliced):
            return set(files.values())
        keys = {*filter(is_selected, files), *self._sliced}
        # A module's extra state is selected as a whole, by a name that need not be a key. So is a
        # quantized weight, whose parts have names like "0._weight_scale".
        keys.update(key for key in files if "_extra_state" in key or _PART_KEY.search(key))
        if not is_flat:
            keys.update(_possible_subtrees(files, [str(pattern) for pattern in patterns]))
        return {files[key] for key in keys}


def _possible_subtrees(files: Mapping[str, str], patterns: list[str]) -> Iterable[str]:
    """Yield the keys that, if they named subtrees, could hold a tensor that a pattern matches."""
    glob_starts = []
    for pattern in patterns:
        literal = pattern if pattern in files else _WILDCARD.split(pattern)[0]
        parents = (literal[: dot.start()] for dot in re.finditer(r"\.", literal))
        yield from (parent for parent in parents if parent in files)
        if literal != pattern:
            glob_starts.append(literal)
    starts = tuple(glob_starts)
    yield from (key for key in files if f"{key}.".startswith(starts))
