"""Turns config.json into a model class and a config, and reads the generation settings.

The files are data from elsewhere. Entries that would make transformers import code, contact the
hub or read another file are dropped or refused before it sees them.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedModel

from aiotensor.core.errors import FormatError, MismatchError, NotFoundError
from aiotensor.integrations.huggingface._files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    HOW_TO_ADD_FILES,
    parse_json,
)

_UNSAFE_KEYS = (
    "_auto_class",
    "auto_map",
    "configuration_files",
    "custom_generate",
    "transformers_weights",
    "trust_remote_code",
)
# The other implementations are kernels from the hub, or fall back to such kernels.
_BUILT_IN_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
# The options of `from_pretrained` that a caller may pass, besides settings of the config.
_LOADER_OPTIONS = ("attn_implementation", "experts_implementation", "use_kernels")
# What to do instead of passing these options of `from_pretrained`.
_INSTEAD = {
    "device_map": "pass one device as device",
    "quantization_config": "quantize with from_pretrained, and store the result with save_model",
    "revision": "put it in the URL, as in hf://org/model@revision",
    "token": "pass it in storage_options",
    "torch_dtype": "pass dtype",
    "trust_remote_code": "if the model needs its own code, import its class and pass it as cls",
}


def is_unsafe(key: str, value: object) -> bool:
    """Return True for an entry of a config that could name code to run, or a file to read."""
    if "attn_implementation" in key or "experts_implementation" in key:
        return value not in _BUILT_IN_IMPLEMENTATIONS
    return key in _UNSAFE_KEYS


def refuse_adapter(files: Mapping[str, bytes], names: list[str]) -> None:
    """Raise if the checkpoint, whose tensors are `names`, holds an adapter instead of a model."""
    # A folder may have the files of both, and then the weights decide.
    if any(name.startswith("base_model.model.") for name in names) or (
        ADAPTER_CONFIG in files and CONFIG not in files
    ):
        raise MismatchError(
            "the checkpoint holds a PEFT adapter, not a whole model; pass it to load_adapter, "
            "with the model that it was trained on"
        )


def choose_class(files: dict[str, bytes], cls: Any, overrides: dict[str, Any]) -> tuple[Any, Any]:
    """Return the concrete class to build, and its config. `cls` is the argument of `load_model`."""
    if CONFIG not in files:
        raise NotFoundError(f"the model has no {CONFIG}; {HOW_TO_ADD_FILES}")
    if cls is None:
        cls = _architecture(files)
    if _is_model_class(cls):
        return cls, read_config(files, cls.config_class, overrides)
    if not hasattr(cls, "_model_mapping"):
        raise TypeError(
            f"cls must be a model class of transformers, such as AutoModelForCausalLM, not {cls!r}"
        )
    return _resolve_auto_class(cls, read_config(files, None, overrides))


def read_config(files: dict[str, bytes], config_class: Any, overrides: dict[str, Any]) -> Any:
    """Return config.json as a `config_class`, or by default as the class of its `model_type`."""
    settings = parse_json(files, CONFIG, is_unsafe)
    _refuse_named_backbones(settings)
    if config_class is None:
        config_class = _config_class(files, settings)
    elif settings.get("model_type") != config_class.model_type:
        # The class may be for one part of the stored model, such as CLIP's text encoder.
        for part in list(settings.values()):
            if isinstance(part, dict) and part.get("model_type") == config_class.model_type:
                settings = part
    if config_class.base_config_key in settings:
        settings = settings[config_class.base_config_key]
    try:
        return config_class.from_dict(settings, **overrides)
    except Exception as error:  # each config class validates in its own way
        with_overrides = f" with the overrides {sorted(overrides)}" if overrides else ""
        raise FormatError(
            f"{CONFIG}{with_overrides} is not a valid {config_class.__name__}: {error}"
        ) from error


def loader_options(cls: Any, config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides that go to `from_pretrained`. Raises for any that nothing takes."""
    accepted = {*_LOADER_OPTIONS, *inspect.signature(cls).parameters} - {"config"}
    for name in overrides.keys() - accepted:
        if name in _INSTEAD:
            raise TypeError(f"{name!r} is not an option of load_model; {_INSTEAD[name]}")
        if not hasattr(config, name):
            raise TypeError(
                f"{name!r} is neither an option of this call nor a setting of "
                f"{type(config).__name__} that it can override"
            )
    return {name: value for name, value in overrides.items() if name in accepted}


def read_generation_config(files: dict[str, bytes]) -> Any:
    """Return the generation settings, which older models keep in config.json."""
    name = GENERATION_CONFIG if GENERATION_CONFIG in files else CONFIG
    settings = parse_json(files, name, is_unsafe)
    try:
        if name == CONFIG:
            return GenerationConfig.from_model_config(settings)
        generation_config = GenerationConfig.from_dict(settings)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{name} has invalid generation settings: {error}") from error
    # As in `from_pretrained`. Without this, `save_pretrained` would take the settings for the
    # user's own, and refuse the inconsistent ones that many published models have.
    generation_config._original_object_hash = hash(generation_config)
    return generation_config


def _is_model_class(cls: Any) -> bool:
    is_model = isinstance(cls, type) and issubclass(cls, PreTrainedModel)
    return is_model and cls.config_class is not None


def _architecture(files: dict[str, bytes]) -> Any:
    settings = parse_json(files, CONFIG)
    match settings.get("architectures"):
        case [str(name), *_]:
            cls = getattr(transformers, name, None)
            if _is_model_class(cls):
                return cls
            raise _unknown(files, f"the architecture {name!r}")
    _config_class(files, settings)  # an unknown model type is the more useful error
    raise FormatError(
        f"{CONFIG} names no architecture; pass a class as cls, such as AutoModelForCausalLM"
    )


def _config_class(files: dict[str, bytes], settings: dict[str, Any]) -> Any:
    model_type = settings.get("model_type")
    if model_type == "mistral" and "layer_types" in settings:  # the rule of `AutoConfig`
        model_type = "ministral"
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise _unknown(files, f"the model type {model_type!r}")
    return CONFIG_MAPPING[model_type]


def _unknown(files: dict[str, bytes], what: str) -> FormatError:
    if "auto_map" in parse_json(files, CONFIG):
        return FormatError(
            f"{what} needs the model's own code, which aiotensor never runs; if you trust that "
            "code, import the model's class yourself and pass it as cls"
        )
    return FormatError(
        f"transformers {transformers.__version__} does not know {what} in {CONFIG}; "
        "upgrade transformers, or pass the model's class as cls"
    )


def _resolve_auto_class(auto_class: Any, config: Any) -> tuple[Any, Any]:
    """Choose as `auto_class.from_pretrained` does, which cannot be given a state dict."""
    if type(config) not in auto_class._model_mapping:
        raise MismatchError(
            f"{auto_class.__name__} has no class for the model type {config.model_type!r}; "
            "pass another cls, or leave it out to get the config's architecture"
        )
    cls = auto_class._model_mapping[type(config)]
    if isinstance(cls, list | tuple):
        cls = next((c for c in cls if c.__name__ in (config.architectures or ())), cls[0])
    if cls.config_class is config.sub_configs.get("text_config"):
        whole, config = config, config.get_text_config()
        if quantization := getattr(whole, "quantization_config", None):
            config.quantization_config = quantization
    return cls, config


def _refuse_named_backbones(settings: dict[str, Any]) -> None:
    """Raise if a vision model names a backbone that transformers or timm would look up."""
    is_looked_up = (
        settings.get("backbone_config") is None and settings.get("model_type") != "timm_backbone"
    )
    for key, value in settings.items():
        if isinstance(value, dict):
            _refuse_named_backbones(value)
        if key not in ("backbone", "architecture") or not isinstance(value, str):
            continue
        # timm takes names such as "hf-hub:org/model" and "local-dir:/path".
        if ":" in value or (key == "backbone" and is_looked_up):
            raise FormatError(
                f"{CONFIG} names the backbone {value!r}, which would be looked up outside the "
                "model; load the model with from_pretrained, and save it with save_model"
            )
