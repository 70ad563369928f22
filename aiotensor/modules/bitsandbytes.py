"""Loads the 4-bit weights of bitsandbytes, without importing it.

A 4-bit layer puts its scales in the state dict, under names like "weight.absmax", but has no code
that reads them back. `load_state_dict` would copy the packed weight and keep the old scales. The
library's own way to load one is `Params4bit.from_prequantized`, which is what this module calls.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import nn


def is_stored_in_4bit(name: str, tensor: torch.Tensor, stored_names: Container[str]) -> bool:
    return hasattr(type(tensor), "from_prequantized") and f"{name}.absmax" in stored_names


def load_4bit_weights(module: nn.Module, prefix: str, state: dict[str, Any]) -> list[str]:
    """Move the scales from `state` into the module's own 4-bit weights. Returns any errors.

    The packed weights stay in `state`, for torch to copy.
    """
    errors = []
    weight: Any
    for attribute, weight in module.named_parameters(recurse=False):
        name = prefix + attribute
        if name not in state or not is_stored_in_4bit(name, weight, state):
            continue
        shape = tuple(weight.shape if weight.quant_state is None else weight.quant_state.shape)
        scales = {key: state.pop(key) for key in list(state) if key.startswith(f"{name}.")}
        new = type(weight).from_prequantized(
            state[name], scales, device=weight.device, module=weight.module
        )
        if (stored_shape := tuple(new.quant_state.shape)) != shape:
            errors.append(
                f"{name!r} has shape {stored_shape} in the checkpoint, {shape} in the module"
            )
            if weight.module is not None:
                weight.module.quant_state = weight.quant_state
            state[name] = weight
            continue
        if (weight.shape, weight.dtype) != (new.shape, new.dtype):  # it is not quantized yet
            weight.data = new.data
        vars(weight).update(vars(new))
    return errors
