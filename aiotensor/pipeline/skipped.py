"""The warnings about what a file holds, but a call does not return.

Every tensor of a file is either returned or named in a warning. A call that asks for a part of the
checkpoint, with `root` or `select`, hears only about the tensors that it would have asked for.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from aiotensor.core.warnings import list_names, warn
from aiotensor.format import tree
from aiotensor.format.manifest import Manifest, Skipped, Tree


def describe(skipped: Skipped) -> str:
    """Say what was skipped and what to do about it."""
    names = f" {list_names(skipped.names)}" if skipped.names else ""
    return f"{skipped.what}{names}; {skipped.advice}"


def warn_of(groups: Iterable[Skipped]) -> None:
    for skipped in groups:
        warn(f"left out {describe(skipped)}")


def warn_of_dropped_values(names: Sequence[str], option: str) -> None:
    """Warn that `option`, which is not meant for choosing, has flattened away plain values."""
    if names:
        advice = f"{option} keeps only tensors, and flat=True confirms that this is meant"
        warn_of([Skipped("the values", advice, names)])


def omitted_from(manifest: Manifest) -> Iterator[Skipped]:
    """Yield `manifest.omitted` as one group, if it is not empty."""
    if omitted := manifest.omitted:
        more = f" and {len(omitted) - 5:,} more" if len(omitted) > 5 else ""
        advice = "only the library that wrote the file can read that"
        yield Skipped(f"{', '.join(omitted[:5])}{more}", advice)


def lost_by_flattening(structure: Tree) -> list[Skipped]:
    """Describe the arrays and tensors that a tree has, but that are not plain tensor entries."""
    arrays, compound = [], []
    for name, node in tree.composites(structure):
        if node.type == "numpy.ndarray":
            arrays.append(name)
        elif node.is_tensor:
            compound.append(name)
    advice = "only a load of the whole tree returns them"
    parts_advice = f"their parts have flat names of their own, but {advice} whole"
    return [
        Skipped("the NumPy arrays", advice, arrays),
        Skipped("the sparse, quantized or nested tensors", parts_advice, compound),
    ]


def below_root(groups: Iterable[Skipped], root: str | None) -> Iterator[Skipped]:
    """Yield the groups that have names below `root`, with the names that they would have there."""
    prefix = f"{root}." if root else ""
    for skipped in narrowed(groups, lambda name: name.startswith(prefix)):
        yield replace(skipped, names=[name.removeprefix(prefix) for name in skipped.names])


def narrowed(groups: Iterable[Skipped], keep: Callable[[str], object]) -> Iterator[Skipped]:
    """Yield the groups with only the names that `keep` accepts, unless none is left."""
    for skipped in groups:
        if names := [name for name in skipped.names if keep(name)]:
            yield replace(skipped, names=names)
