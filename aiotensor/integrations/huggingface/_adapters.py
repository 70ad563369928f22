"""Looks through what PEFT has put into a model, to the model underneath.

This module does not import peft. Until the application has, no model can have an adapter.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

HOW_TO_CONVERT = (
    "save it as a plain LoRA adapter, with path_initial_model_for_weight_conversion in PEFT's "
    "save_pretrained"
)

# The values of `init_lora_weights` that neither change the base weights nor read files.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def is_peft_model(model: object) -> bool:
    """Return True for a `PeftModel`, as opposed to the model that it wraps."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def uncompiled(model: Any) -> Any:
    """Return the module that was given to `torch.compile`, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def base_model(model: Any) -> Any:
    """Return the transformers model that `model` is or wraps."""
    model = uncompiled(model)
    if is_peft_model(model):
        model = uncompiled(model.get_base_model())
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a model of transformers or PEFT, not {type(model).__name__}"
        )
    return model


def adapter_layers(model: torch.nn.Module) -> list[Any]:
    """Return the layers that PEFT has injected into the model."""
    return [module for module in model.modules() if _is_adapter_layer(module)]


def base_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and persistent buffers that the model would have without adapters."""
    return dict(_walk(model, ""))


def refuse_merged(model: torch.nn.Module) -> None:
    """Raise if an adapter has been added to the base weights, and PEFT may subtract it again."""
    if any(layer.merged for layer in adapter_layers(model)):
        raise ValueError(
            "an adapter is merged into the model's weights; call unmerge_adapter() first, and "
            "merge it again afterwards"
        )


def base_changing_method(config: Any) -> str | None:
    """Return the name of the method, such as "pissa", by which an adapter changes base weights."""
    if getattr(config, "kasa_config", None):
        return "kasa"
    method = getattr(config, "init_lora_weights", True)
    return None if method in _PLAIN_INITIALIZATIONS else str(method)


def _is_adapter_layer(module: object) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return isinstance(module, getattr(tuners, "BaseTunerLayer", ()))


def _is_saved_module(module: object) -> bool:
    """Return True for PEFT's wrapper around one of `modules_to_save`, or trainable tokens."""
    utilities = sys.modules.get("peft.utils.other")
    return isinstance(module, getattr(utilities, "AuxiliaryTrainingWrapper", ()))


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    has_adapter = False
    while _is_adapter_layer(module) or _is_saved_module(module):
        module = module.base_layer if _is_adapter_layer(module) else module.original_module
        has_adapter = True
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in list(module._modules.items()):
        if has_adapter and name == "parametrizations":
            # During a forward pass in another thread, LoRA on fused experts parametrizes them.
            for path, tensor in list(_walk(child, "")):
                yield prefix + re.sub(r"\.original$", "", path), tensor
        elif child is not None:
            yield from _walk(child, f"{prefix}{name}.")
