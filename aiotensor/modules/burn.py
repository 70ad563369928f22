"""Burn's conventions: a Linear weight is [in, out], and a norm has `gamma` and `beta`."""

from functools import partial
from typing import Any

import torch
from torch import nn

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


def options(module: nn.Module, *, to_burn: bool) -> dict[str, Any]:
    names: dict[str, str] = {}
    transposed = set()
    for path, layer in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(layer, nn.Linear):
            if nn.utils.parametrize.is_parametrized(layer):
                raise ValueError(f"{path!r} is parametrized, which Burn's Linear cannot be")
            transposed.add(f"{prefix}weight")
        elif isinstance(layer, _NORMS):
            names |= {f"{prefix}weight": f"{prefix}gamma", f"{prefix}bias": f"{prefix}beta"}
    transform = partial(_transpose, transposed, to_burn)
    if to_burn:
        return {"select": _is_in_burn, "rename": names, "transform": transform}
    return {"rename": {burn: own for own, burn in names.items()}, "transform": transform}


def _transpose(names: set[str], is_saving: bool, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name not in names:
        return tensor
    return tensor.t() if is_saving else tensor.t().contiguous()  # a save needs no copy


def _is_in_burn(name: str) -> bool:
    return name.rpartition(".")[2] != "num_batches_tracked"
