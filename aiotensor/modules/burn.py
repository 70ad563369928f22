"""Translates between the conventions of torch modules and those of Burn, the Rust framework.

Burn stores the weight of a Linear layer as [in, out], the transpose of torch's. It calls the weight
and bias of a normalization layer `gamma` and `beta`, and it has no `num_batches_tracked`.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


def options(module: nn.Module, *, to_burn: bool) -> dict[str, Any]:
    """Return the keyword arguments for saving `module` for Burn, or for loading it from Burn."""
    burn_names: dict[str, str] = {}  # by torch's name
    transposed = set()
    for path, layer in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(layer, nn.Linear):
            if nn.utils.parametrize.is_parametrized(layer):
                raise ValueError(f"{path!r} is parametrized, which Burn's Linear cannot be")
            transposed.add(f"{prefix}weight")
        elif isinstance(layer, _NORMS):
            burn_names |= {f"{prefix}weight": f"{prefix}gamma", f"{prefix}bias": f"{prefix}beta"}
    transform = partial(_transpose, transposed, to_burn)
    if to_burn:
        return {"select": _exists_in_burn, "rename": burn_names, "transform": transform}
    torch_names = {burn_name: torch_name for torch_name, burn_name in burn_names.items()}
    return {"rename": torch_names, "transform": transform}


def _transpose(names: set[str], is_saving: bool, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name not in names:
        return tensor
    # A save can read a strided view, so it needs no contiguous copy.
    return tensor.t() if is_saving else tensor.t().contiguous()


def _exists_in_burn(name: str) -> bool:
    return name.rpartition(".")[2] != "num_batches_tracked"
