"""How a checkpoint's names become a model's, by transformers' own rules for each architecture.

Checkpoints keep the layout that their architecture was published with. transformers adds or drops
a prefix, renames old names, and fuses the experts of a layer into one tensor.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from aiotensor.core.errors import MismatchError
from aiotensor.core.warnings import list_names
from aiotensor.format.manifest import TensorInfo

CASTABLE = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


class Conversion:
    """The route of each stored tensor into `model`, whose weights are `weights`.

    Attributes:
        targets: The model's name for each stored name that it has a place for. The experts of a
            layer have the same target.
        unexpected: The other stored names.
    """

    def __init__(
        self, model: Any, weights: Mapping[str, torch.Tensor], stored_names: Iterable[str]
    ) -> None:
        self._model = model
        self.targets: dict[str, str] = {}
        self.unexpected: list[str] = []
        # For each target that is computed: its converter, and `(stored name, pattern)` pairs.
        self._computed: dict[str, tuple[Any, list[tuple[str, str]]]] = {}

        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = model.base_model_prefix
        # The order matters: experts are stacked in the order in which they are added.
        for name in sorted(stored_names, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, weights)
            if target not in weights and name in weights:  # it is in the model's layout already
                target, pattern = name, None
            if target not in weights:
                self.unexpected.append(name)
                continue
            self.targets[name] = target
            if pattern is not None:
                _, sources = self._computed.setdefault(target, (by_pattern[pattern], []))
                sources.append((name, pattern))

    def is_computed(self, stored_name: str) -> bool:
        """Return whether the tensor is fused or rearranged on its way into the model."""
        return self.targets[stored_name] in self._computed

    def apply(self, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the tensors in the model's layout. `stored` is emptied, to free memory early."""
        converted = {}
        for target, (rule, sources) in self._computed.items():
            converter = copy.deepcopy(rule)
            for name, pattern in sources:
                converter.add_tensor(target, name, pattern, stored.pop(name))
            try:
                results = converter.convert(target, model=self._model, config=self._model.config)
            except (RuntimeError, ValueError) as error:
                raise MismatchError(
                    f"{target!r} cannot be made from {list_names([name for name, _ in sources])}, "
                    f"because a part is missing or has the wrong shape ({error}); "
                    "use a complete checkpoint of this architecture"
                ) from error
            for name, result in results.items():
                converted[name] = result[0] if isinstance(result, list) else result
        for name, target in self.targets.items():
            if name in stored:
                converted[target] = stored.pop(name)
        stored.clear()
        return converted

    def preview(self, stored: Mapping[str, TensorInfo]) -> dict[str, torch.Tensor]:
        """Return meta tensors with the names and shapes that `apply` would give."""
        shapes = {name: torch.empty(stored[name].shape, device="meta") for name in self.targets}
        return self.apply(shapes)


def mismatch(
    what: str,
    way_out: str,
    *,
    missing: Sequence[str] = (),
    unexpected: Sequence[str] = (),
    shapes: Sequence[tuple[str, Sequence[int], Sequence[int]]] = (),
) -> MismatchError:
    """Return the error for a checkpoint that does not fit. `shapes` has (name, stored, wanted)."""
    lines = [f"the checkpoint does not fit {what}:"]
    if missing:
        lines.append(f"it lacks {list_names(missing)}")
    if unexpected:
        lines.append(f"there is no place for {list_names(unexpected)}")
    for name, stored, wanted in shapes[:5]:
        lines.append(f"{name!r} has the shape {tuple(stored)}, but {tuple(wanted)} is needed")
    if len(shapes) > 5:
        lines.append(f"{len(shapes) - 5:,} more shapes differ")
    error = MismatchError("\n  ".join([*lines, way_out]))
    error.missing, error.unexpected = list(missing), list(unexpected)
    return error
