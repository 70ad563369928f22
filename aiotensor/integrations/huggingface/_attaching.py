"""Attaches a stored adapter to a model, and restores the model if that fails.

PEFT adds an adapter's layers before it can tell whether the weights fit, and has no call that
takes the layers out again. But it changes only attributes of modules, so a shallow copy of those
attributes is enough to go back.
"""

import asyncio
import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import peft
import torch

from aiotensor.core.errors import FormatError, MismatchError, NotFoundError
from aiotensor.integrations.huggingface import _adapters
from aiotensor.integrations.huggingface._files import (
    ADAPTER_CONFIG,
    CONFIG,
    HOW_TO_ADD_FILES,
    parse_json,
)
from aiotensor.integrations.huggingface._weights import mismatch

# Some of PEFT's other methods load further models or files that their config names, or share
# state between adapters, so that one cannot be replaced.
_METHODS = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")
# These import a module that the config names, rebuild the model, or need other adapters.
_UNSUPPORTED_SETTINGS = ("megatron_config", "layer_replication", "arrow_config")
_WAY_OUT = "load the adapter onto the model that it was trained on, from a complete checkpoint"


class Attachment:
    """One adapter on its way into a model. Only `commit` changes the model.

    Attributes:
        model: The model, which after `commit` is the PEFT model.
    """

    def __init__(
        self, model: Any, name: str, files: dict[str, bytes], stored_names: Collection[str]
    ) -> None:
        # PEFT makes the name an attribute of modules, and cuts it out of weights' names to save.
        if name in ("weight", "bias") or hasattr(torch.nn.ModuleDict(), name):
            raise ValueError(f"torch's modules use the name {name!r}; choose another name")
        self.model = _adapters.uncompiled(model)
        self._name = name
        self._base = _adapters.base_model(model)
        self._config = _read_config(files)
        if CONFIG in files and not any(map(_is_adapter_weight, stored_names)):
            raise MismatchError(
                "these are the weights of a whole model; if its folder also has an adapter, pass "
                "the URL of that file, such as adapter_model.safetensors"
            )
        # PEFT looks this name up when it saves, so it must not come from a file.
        self._config.base_model_name_or_path = self._base.name_or_path or None
        _warm_up()

    def commit(self, tensors: dict[str, torch.Tensor], is_cancelled: Callable[[], bool]) -> None:
        """Attach the adapter with the weights `tensors`, or leave the model as it was."""
        self._check_model()
        with _restoring_on_error(self.model) as keep_value:
            old = {id(parameter): parameter for parameter in self.model.parameters()}
            try:
                model = self._add_layers()
            except (TypeError, ValueError) as error:
                raise MismatchError(f"PEFT cannot add the adapter: {error}; {_WAY_OUT}") from error
            # An adapter may bring biases and embeddings, which overwrite the base model's.
            for name, weight in model.state_dict(keep_vars=True).items():
                if name in tensors:
                    keep_value(weight)
            self._fill_layers(model, tensors, old)
            model.eval()
            if is_cancelled():  # the caller would never get the PEFT model
                raise asyncio.CancelledError
        self.model = model

    def _check_model(self) -> None:
        _adapters.refuse_merged(self._base)
        if not _adapters.is_peft_model(self.model):
            if _adapters.adapter_layers(self._base):
                raise ValueError(
                    "the model already has adapter layers; pass the PEFT model that wraps it, "
                    "which load_adapter returned"
                )
        elif self._config.peft_type != self.model.peft_type:
            raise MismatchError(
                f"the adapter is of the type {self._config.peft_type.value}, and a PEFT model "
                "cannot mix types; load it onto a model without adapters"
            )

    def _add_layers(self) -> Any:
        model, name, config = self.model, self._name, self._config
        if not _adapters.is_peft_model(model):
            cls = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)
            return cls(model, config, name)
        active = list(model.active_adapters)
        if name in model.peft_config:
            others = [other for other in model.peft_config if other != name]
            if others and name in active:  # or else PEFT switches by itself, with a warning
                model.set_adapter(others[0], inference_mode=True)
            model.delete_adapter(name)
        if not model.peft_config:
            # PEFT cannot add an adapter while none is active. Its constructor starts like this.
            model.active_adapter = name
            if not config.is_prompt_learning:
                model.base_model.active_adapter = name
        model.add_adapter(name, config)
        if name in active or not active:
            model.set_adapter(name, inference_mode=True)
            if len(active) > 1:
                model.base_model.set_adapter(active, inference_mode=True)
        return model

    def _fill_layers(
        self, model: Any, tensors: dict[str, torch.Tensor], old: dict[int, Any]
    ) -> None:
        try:
            result = peft.set_peft_model_state_dict(model, tensors, adapter_name=self._name)
        except KeyError as error:  # PEFT looks up prompts and `modules_to_save` by name
            raise mismatch("the adapter", _WAY_OUT, missing=[str(error.args[0])]) from None
        except RuntimeError as error:
            causes = "\n  ".join(line.strip() for line in str(error).splitlines()[:6])
            raise MismatchError(f"{causes}\n  {_WAY_OUT}") from None
        # PEFT also calls the base weights and the other adapters missing, and the second name of
        # a tied weight. It loads prompts apart from the rest, and so misreports them too.
        unfilled = set(result.missing_keys)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        filled = {id(value) for name, value in parameters.items() if name not in unfilled}
        missing = [
            name
            for name, value in parameters.items()
            if id(value) not in old and id(value) not in filled
            if not name.startswith("prompt_encoder.")
        ]
        unexpected = [name for name in result.unexpected_keys if name != "prompt_embeddings"]
        if missing or unexpected:
            raise mismatch("the adapter", _WAY_OUT, missing=missing, unexpected=unexpected)


@cache
def _warm_up() -> None:
    """Have PEFT import its optional packages now, which takes seconds, and not under the lock."""
    with torch.device("meta"):
        layers = torch.nn.Sequential(torch.nn.Linear(1, 1))
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), layers)


def _is_adapter_weight(name: str) -> bool:
    return name.startswith("base_model.") or name == "prompt_embeddings"


def _read_config(files: dict[str, bytes]) -> Any:
    if ADAPTER_CONFIG not in files:
        raise NotFoundError(
            f"the checkpoint has no {ADAPTER_CONFIG}; if it is a whole model, use load_model or "
            f"update_model, and if it is an adapter, {HOW_TO_ADD_FILES}"
        )
    settings = parse_json(files, ADAPTER_CONFIG)
    unsupported = [name for name in _UNSUPPORTED_SETTINGS if settings.get(name)]
    if settings.get("peft_type") not in _METHODS:
        unsupported = [f"the peft_type {settings.get('peft_type')!r}"]
    if unsupported:
        raise FormatError(
            f"{ADAPTER_CONFIG} has {unsupported[0]}, which load_adapter does not support; "
            "use PeftModel.from_pretrained on a local folder"
        )
    try:
        # In inference mode, PEFT does not load the tokenizer that a prompt's config names.
        config = peft.PeftConfig.from_peft_type(**{**settings, "inference_mode": True})
    except (ImportError, TypeError, ValueError) as error:
        raise FormatError(f"{ADAPTER_CONFIG} is not valid: {error}") from error
    if method := _adapters.base_changing_method(config):
        raise FormatError(
            f"the adapter would change the base weights with {method}; {_adapters.HOW_TO_CONVERT}"
        )
    return config


@contextmanager
def _restoring_on_error(model: torch.nn.Module) -> Iterator[Callable[[torch.Tensor], None]]:
    """Undo the block's changes to the modules if it raises.

    Values of tensors are restored only if the block has passed them to the yielded function.
    """
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    # Containers are refilled instead of replaced, because modules share some, such as the configs.
    containers: list[tuple[Any, Any]] = [
        (value, copy.copy(value))
        for _, saved in attributes
        for value in saved.values()
        if isinstance(value, dict | list | set)
    ]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    values: list[tuple[torch.Tensor, torch.Tensor]] = []
    try:
        yield lambda tensor: values.append((tensor, tensor.detach().to("cpu", copy=True)))
    except BaseException:
        for container, content in attributes + containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for parameter, requires_grad in flags:
            parameter.requires_grad = requires_grad
        with torch.inference_mode():
            for tensor, value in values:
                tensor.copy_(value)
        raise
