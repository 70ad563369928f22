"""Checks that a checkpoint fills the whole of a vLLM model.

vLLM allocates weights without initializing them, and its own check skips linear layers. A missing
tensor would therefore leave arbitrary values in the model.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from aiotensor import MismatchError, TensorInfo

if TYPE_CHECKING:
    import torch

# The scales of a quantized KV cache have defaults, and most checkpoints leave them out.
_OPTIONAL = re.compile(r"(.*\.)?(q|k|v|prob)_(scale|zero_point)")
_CASTABLE = frozenset({"float16", "bfloat16", "float32", "float64"})
_MAX_NAMES_SHOWN = 5


def find_ties(model: torch.nn.Module) -> dict[str, str]:
    """Return `{name: first name}` for each further name of a parameter."""
    first_names: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    pairs = [(name, first_names.setdefault(id(parameter), name)) for name, parameter in named]
    return {name: first for name, first in pairs if name != first}


def load_all(
    model: torch.nn.Module, weights: Iterable[tuple[str, torch.Tensor]], *, is_quantized: bool
) -> None:
    """Pass `weights` to a new model, and raise `MismatchError` if they leave any of it unfilled."""
    # `load_weights` reports a fused weight as loaded after any one of its parts. So the first
    # element of each part is set to NaN, which loading that part overwrites.
    parts = [] if is_quantized else list(_fused_parts(model))
    for part in parts:
        part.first_element.fill_(math.nan)
    loaded = model.load_weights(weights)  # type: ignore[operator]
    missing = [] if loaded is None else _unloaded(model, set(loaded), is_quantized)
    missing += [
        f"{part.parameter} ({part.label})"
        for part in parts
        if part.parameter not in missing and part.first_element.isnan()
    ]
    if missing:
        error = MismatchError(
            f"the checkpoint has no values for {_summarize(missing)}; if this model needs none, "
            "set check_missing to false"
        )
        error.missing = missing
        raise error


class _Part(NamedTuple):
    """A part of a parameter that a checkpoint may store as a tensor of its own."""

    parameter: str
    label: str
    first_element: torch.Tensor


def _fused_parts(model: torch.nn.Module) -> Iterator[_Part]:
    for name, parameter in model.named_parameters():
        data = parameter.data
        if data.is_meta or not data.is_floating_point() or not data.numel():
            continue
        layer, _, leaf = name.rpartition(".")
        sizes = getattr(model.get_submodule(layer), "output_partition_sizes", ())
        if len(sizes) > 1 and leaf in ("weight", "bias") and len(data) == sum(sizes):
            for number, row in enumerate(accumulate(sizes[:-1], initial=0)):
                if sizes[number]:
                    first = data[(row,) + (0,) * (data.ndim - 1)]
                    yield _Part(name, f"part {number + 1} of {len(sizes)}", first)
        elif leaf in ("w13_weight", "w2_weight") and data.ndim == 3:
            # These hold all the experts. w13 has each one's gate and up projections in turn.
            rows = (0, data.shape[1] // 2) if leaf == "w13_weight" else (0,)
            for expert in range(len(data)):
                for row in rows:
                    yield _Part(name, f"expert {expert}, row {row}", data[expert, row, 0])


def _unloaded(model: torch.nn.Module, loaded: set[str], is_quantized: bool) -> list[str]:
    loaded |= {first for name, first in find_ties(model).items() if name in loaded}
    missing = [
        name
        for name, parameter in model.named_parameters()
        if name not in loaded and parameter.numel() and not _OPTIONAL.fullmatch(name)
    ]
    if not is_quantized:
        return missing
    # Quantization methods compute some parameters, so only a layer that got nothing is an error.
    layers = {name.rpartition(".")[0] for name in loaded}
    return [name for name in missing if name.rpartition(".")[0] not in layers]


def check_same_tensors(
    old: Mapping[str, TensorInfo], new: Mapping[str, TensorInfo], optional: Collection[str]
) -> None:
    """Raise `MismatchError` unless `new` has the names, shapes and kinds of dtype of `old`.

    The names in `optional` may be in only one of the two.
    """
    missing = [name for name in old if name not in new and name not in optional]
    unexpected = [name for name in new if name not in old and name not in optional]
    changed = [
        f"{name} is {info.dtype} {list(info.shape)}, not {old[name].dtype} {list(old[name].shape)}"
        for name, info in new.items()
        if name in old and not _can_replace(old[name], info)
    ]
    problems = {"missing": missing, "unexpected": unexpected, "changed": changed}
    if found := [f"{kind}: {_summarize(names)}" for kind, names in problems.items() if names]:
        error = MismatchError(
            f"the tensors differ from those that the engine started with ({'; '.join(found)})"
        )
        error.missing, error.unexpected = missing, unexpected
        raise error


def _can_replace(old: TensorInfo, new: TensorInfo) -> bool:
    return old.shape == new.shape and (
        old.dtype == new.dtype or {old.dtype, new.dtype} <= _CASTABLE
    )


def _summarize(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
