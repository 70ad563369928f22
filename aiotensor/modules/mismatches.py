"""Explains why a checkpoint does not fit a module, in a message that is short enough to read.

An option is suggested only after it has been tried on the manifest: with it, every name that the
module needs is there, with the right shape.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from torch import nn

from aiotensor.core.errors import MismatchError
from aiotensor.core.warnings import list_names, warn
from aiotensor.format import tree
from aiotensor.format.composite import Composite
from aiotensor.modules.slots import ModuleSlots, Slot
from aiotensor.modules.stored import StoredState
from aiotensor.pipeline.selection import Catalog, Selection, did_you_mean

_MAX_LINES = 8  # for each kind of problem
_MAX_LINE_CHARS = 400
_MAX_SUGGESTIONS = 2
# Candidates for an option come from comparing a few missing names with all the unexpected ones.
_MAX_SAMPLES = 4
_MAX_CANDIDATES = 16


def raise_mismatches(problems: Iterable[str | None], advice: Sequence[str] = ()) -> None:
    """Raise a `MismatchError` for the problems, if there are any. None is skipped."""
    if lines := _first_problems(problems):
        raise _error([*lines, *advice], [], [])


def warn_of_removed_submodules(names: Sequence[str]) -> None:
    if names:
        warn(
            f"the checkpoint has {list_names(names)} for a submodule that is None, so nothing took "
            "them; leave them out with select= if that is intended"
        )


class Explainer:
    """Words the errors and warnings about the names of one match. Its methods run in workers."""

    def __init__(
        self,
        found: ModuleSlots,
        stored: StoredState,
        catalog: Catalog,
        selection: Selection,
        root: str | None,
    ) -> None:
        self._found, self._stored, self._catalog = found, stored, catalog
        self._selection, self._root = selection, root
        self._tensors = dict(stored.tensors)  # matching removes some from `stored`
        self.notes: list[str] = []
        """Lines to end every error with."""

    def raise_if_any(
        self, missing: list[str], unexpected: list[str], problems: Iterable[str | None] = ()
    ) -> None:
        """Raise a `MismatchError` unless all three are empty. A problem that is None is skipped."""
        lines = _first_problems(problems)
        if not (missing or unexpected or lines):
            return
        suggestions = self._suggestions(missing)
        similar = [] if suggestions else unexpected
        lines = [
            *_first((self._describe_missing(n, similar) for n in missing), len(missing), "missing"),
            *_first(
                (f"{n!r} is not in the module" for n in unexpected), len(unexpected), "unexpected"
            ),
            *lines,
            *self._objects_in_the_way(missing, unexpected),
            *suggestions,
            *self.notes,
        ]
        raise _error(lines, missing, unexpected)

    def warn_that_nothing_matched(self, missing: list[str], unexpected: list[str]) -> None:
        sides = [
            f"the module has {list_names(missing, 3) or 'no tensors'}",
            f"the checkpoint has {list_names(unexpected, 3) or 'no tensors for it'}",
            *self._objects_in_the_way(missing, unexpected),
            *(self._suggestions(missing) or ["check root=, select= and rename="]),
        ]
        warn(f"load_into loaded nothing, because no name matches: {'; '.join(sides)}")

    def _describe_missing(self, name: str, unexpected: list[str]) -> str:
        if name in self._stored.dataless:
            return (
                f"{name!r} is missing from the checkpoint: it was saved from the meta device, "
                "without data, as the weights of an offloaded layer are"
            )
        if name in self._stored.whole_values:
            value = self._stored.whole_values[name]
            kind = value.type if isinstance(value, Composite) else type(value).__name__
            return f"{name!r} is missing from the checkpoint, which has a {kind!r} in its place"
        slot = self._found.slots.get(name)
        similar = (other for other in unexpected if not slot or self._fits(other, slot))
        return f"{name!r} is missing from the checkpoint{did_you_mean(name, similar)}"

    def _objects_in_the_way(self, missing: list[str], unexpected: list[str]) -> list[str]:
        """Name the pickled objects that are where the module's tensors should be, or hold some."""
        if not (missing or unexpected):
            return []
        objects = tree.opaque_objects(self._catalog.tree)
        ancestors = {parent for name in (*missing, *unexpected) for parent in _ancestors(name)}
        involved = [name for name in objects if name in ancestors]
        lines = []
        for name in (involved or ([] if self._tensors else list(objects)))[:_MAX_SUGGESTIONS]:
            where = repr(name[:200]) if name else "the whole checkpoint"
            lines.append(
                f"{where} is a pickled {objects[name][:200]!r}, which aiotensor does not create"
            )
        return lines

    def _suggestions(self, missing: list[str]) -> list[str]:
        """Return the options that would give the module every name that it needs."""
        if not missing or self._selection.rename is not None or self._stored.translation:
            return []
        suggestions = []
        for old, new, is_prefix in self._candidates(missing):
            if is_prefix and not new and self._selection == Selection():
                root = f"{self._root}.{old[:-1]}" if self._root else old[:-1]
                option = f"root={root!r}"
                names = {n[len(old) :]: n for n in self._tensors if n.startswith(old)}
            else:
                code, rename = _rename_option(old, new, is_prefix)
                option = f"rename=lambda name: {code}"
                names = {rename(name): name for name in self._tensors}
                if len(names) < len(self._tensors):
                    continue
            if self._is_complete(names):
                is_exact = all(name in self._found for name in names)
                suggestions.append((not is_exact, option))
        # Prefer a root, which also leaves out the rest of a training checkpoint.
        suggestions.sort(key=lambda found: (found[0], not found[1].startswith("root")))
        kind = suggestions[0][1][:4] if suggestions else ""
        return [
            f"the names fit with {option[:_MAX_LINE_CHARS]}" + " and strict=False" * has_more
            for has_more, option in suggestions
            if option.startswith(kind) and has_more == suggestions[0][0]
        ][:_MAX_SUGGESTIONS]

    def _candidates(self, missing: list[str]) -> list[tuple[str, str, bool]]:
        """Return the likeliest (old text, new text, whether it is a prefix) to replace in names."""
        votes: Counter[tuple[str, str, bool]] = Counter()
        unexpected = [name for name in self._tensors if name not in self._found]
        samples = [name for name in missing if name in self._found.slots]
        for name in samples[:: max(1, len(samples) // _MAX_SAMPLES)]:
            leaf = name.rpartition(".")[2]
            for other in unexpected:
                if other.rpartition(".")[2] == leaf and self._fits(other, self._found.slots[name]):
                    votes.update(_differences(other.split("."), name.split(".")))
        by_promise = sorted(votes, key=lambda edit: (-votes[edit], len(edit[0]) + len(edit[1])))
        return by_promise[:_MAX_CANDIDATES]

    def _is_complete(self, stored_names: dict[str, str]) -> bool:
        """Return whether the module's slots are all filled, given each new name's stored name."""
        filled = set()
        for name, slot in self._found.slots.items():
            if name in stored_names:
                if not self._fits(stored_names[name], slot):
                    return False
                filled.add(slot)
        return all(
            slot in filled or not slot.is_persistent or name.endswith("num_batches_tracked")
            for name, slot in self._found.slots.items()
        )

    def _fits(self, stored_name: str, slot: Slot) -> bool:
        if stored_name not in self._tensors:
            return False
        entry, ranges = self._tensors[stored_name]
        shape = entry.shape if ranges is None else tuple(map(len, ranges))
        # An observer's empty buffer takes its shape from the checkpoint, like a lazy parameter.
        is_open = nn.parameter.is_lazy(slot.tensor) or not slot.tensor.numel()
        return is_open or shape == slot.tensor.shape


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[str, str, bool]]:
    """Yield the replacements that turn one name into another, given as their components."""
    while old and new and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    yield _joined(old), _joined(new), True
    while old and new and old[0] == new[0]:
        old, new = old[1:], new[1:]
    if old:  # it may be anywhere, like the "_orig_mod." of each compiled layer
        yield _joined(old), _joined(new), False


def _joined(components: list[str]) -> str:
    return "".join(f"{component}." for component in components)


def _rename_option(old: str, new: str, is_prefix: bool) -> tuple[str, Callable[[str], str]]:
    """Return the text of an expression that renames `name`, and a function that does the same."""
    if not is_prefix:
        return f"name.replace({old!r}, {new!r})", lambda name: name.replace(old, new)
    stripped = f"name.removeprefix({old!r})" if old else "name"
    return f"{new!r} + {stripped}" if new else stripped, lambda name: new + name.removeprefix(old)


def _ancestors(name: str) -> Iterator[str]:
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def _first_problems(problems: Iterable[str | None]) -> list[str]:
    listed = [problem for problem in problems if problem]
    return _first(iter(listed), len(listed), "mismatched")


def _first(lines: Iterator[str], count: int, kind: str) -> list[str]:
    shown = [line[:_MAX_LINE_CHARS] for line in islice(lines, _MAX_LINES)]
    if count > len(shown):
        shown.append(f"... and {count - len(shown):,} more {kind} names, {count:,} in all")
    return shown


def _error(lines: list[str], missing: list[str], unexpected: list[str]) -> MismatchError:
    listed = "".join(f"\n  {line}" for line in lines)
    error = MismatchError(f"the checkpoint does not fit the module:{listed}")
    vars(error).update(missing=missing, unexpected=unexpected)
    return error
