"""Creates a model from its config and its stored tensors, through `from_pretrained`."""

import copy
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers.initialization import meta_device_safe_creation_ops

from aiotensor.api.open import Checkpoint
from aiotensor.core.errors import FormatError
from aiotensor.core.warnings import warn
from aiotensor.format.manifest import TensorInfo
from aiotensor.integrations.huggingface import _config
from aiotensor.integrations.huggingface._files import ADAPTER_CONFIG
from aiotensor.integrations.huggingface._weights import CASTABLE, Conversion, mismatch

# Other methods load kernels from the hub, or read the checkpoint's files themselves.
_QUANTIZATION_METHODS = ("bitsandbytes", "torchao")


class Builder:
    """Plans the load of one model from the checkpoint's index, and then builds the model.

    Attributes:
        casts: The dtype to cast to while reading, by stored name.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        files: dict[str, bytes],
        cls: Any,
        dtype: object,
        overrides: dict[str, Any],
    ) -> None:
        self._stored = checkpoint.tensors
        self._metadata = checkpoint.metadata
        _config.refuse_adapter(files, list(self._stored))
        if ADAPTER_CONFIG in files:
            warn(
                f"the model has an {ADAPTER_CONFIG}, but unlike from_pretrained, load_model does "
                "not apply an adapter; pass the adapter's weights file to load_adapter"
            )
        self._cls, self._config = _config.choose_class(files, cls, overrides)
        self._options = _config.loader_options(self._cls, self._config, overrides)
        self._generation_config = (
            _config.read_generation_config(files) if self._cls.can_generate() else None
        )
        self._quantization = quantization_method(self._config)
        if self._quantization not in (None, *_QUANTIZATION_METHODS):
            raise FormatError(
                f"the model is quantized with {self._quantization!r}, and load_model supports only "
                f"{' and '.join(_QUANTIZATION_METHODS)}; use from_pretrained on a local folder"
            )
        if dtype in (None, "auto"):
            dtype = self._config.dtype or _first_dtype(self._stored, checkpoint.format)
        self._dtype = CASTABLE.get(str(dtype).removeprefix("torch."))
        if self._dtype is None:
            raise ValueError(f"dtype must be 'auto' or one of {list(CASTABLE)}, not {dtype!r}")
        self.casts = self._plan_casts()

    def build(self, tensors: dict[str, torch.Tensor], initialize: list[str]) -> Any:
        """Return the model. It takes over `tensors`, which is left empty."""
        device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        try:
            model, report = self._cls.from_pretrained(
                None,
                config=self._config,
                state_dict=self._state_dict(tensors),
                dtype=self._dtype,
                device_map=device if self._quantization or device.type != "cpu" else None,
                ignore_mismatched_sizes=True,  # to get the names, instead of a bare RuntimeError
                output_loading_info=True,
                **{"use_kernels": False, **self._options},
            )
        except RuntimeError as error:
            if "conversion" in str(error) and not self._quantization:
                # transformers only logs which weights it could not fuse. This raises with names.
                skeleton = self._skeleton()
                Conversion(skeleton, skeleton.state_dict(), self._stored).preview(self._stored)
            raise
        finally:
            tensors.clear()
        self._check(report, initialize)
        if self._generation_config is not None:
            model.generation_config = self._generation_config
        # transformers has recorded the path "None", which PEFT would look for on the hub.
        model.name_or_path = model.config.name_or_path = ""
        return model

    def _plan_casts(self) -> dict[str, torch.dtype]:
        """Choose the casts that are sure to be right. transformers makes any others."""
        others = {
            name
            for name, info in self._stored.items()
            if CASTABLE.get(info.dtype, self._dtype) != self._dtype
        }
        if not others or self._quantization:
            return {}
        skeleton = self._skeleton()
        weights = skeleton.state_dict()
        in_float32 = [
            re.compile(glob.replace("*", ".*"))
            for globs in (skeleton._keep_in_fp32_modules, skeleton._keep_in_fp32_modules_strict)
            for glob in globs or ()
        ]
        return {
            name: weights[target].dtype
            for name, target in Conversion(skeleton, weights, self._stored).targets.items()
            if name in others
            and weights[target].dtype == self._dtype
            and not any(pattern.search(target) for pattern in in_float32)
        }

    def _skeleton(self) -> Any:
        """Return the model without memory for its weights, to look at their names and dtypes."""
        options = {name: value for name, value in self._options.items() if name != "use_kernels"}
        with torch.device("meta"), meta_device_safe_creation_ops():
            return self._cls._from_config(copy.deepcopy(self._config), dtype=self._dtype, **options)

    def _state_dict(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        if self._quantization == "torchao":
            return _join_torchao_parts(tensors, self._metadata)
        if self._quantization:
            return tensors
        return {name: _Handover(tensors.pop(name)) for name in list(tensors)}

    def _check(self, report: dict[str, Any], initialize: list[str]) -> None:
        def is_required(name: str) -> bool:
            return not any(fnmatchcase(name, glob) for glob in initialize)

        missing = sorted(filter(is_required, report["missing_keys"]))
        shapes = sorted(entry for entry in report["mismatched_keys"] if is_required(entry[0]))
        if missing or shapes:
            names = [*missing, *(name for name, _, _ in shapes)]
            globs = sorted({re.sub(r"\.[^.]+$", ".*", name) for name in names})
            hint = f"initialize={globs}" if len(globs) <= 3 else "their names as initialize"
            raise mismatch(
                self._cls.__name__,
                f"pass the class that the model was saved from as cls, or pass {hint} to start "
                "these weights from random values",
                missing=missing,
                shapes=shapes,
            )


class _Handover:
    """A state dict's value that gives its tensor away when transformers reads it.

    transformers keeps the state dict until the model is complete, and reads each value once with
    `value[...]`, as it reads a safetensors file. With plain tensors as values, every weight that
    it fuses or casts would be in memory twice.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = [tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor.pop()[index]


def quantization_method(config: Any) -> str | None:
    """Return the name of the method that the config's model is quantized with, if there is one."""
    for part in (config, config.get_text_config(decoder=True)):
        if settings := getattr(part, "quantization_config", None):
            settings = settings if isinstance(settings, dict) else settings.to_dict()
            if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
                return "bitsandbytes"  # older configs do not name it
            return str(settings.get("quant_method"))
    return None


def _first_dtype(stored: Mapping[str, TensorInfo], format: str) -> str:
    """Return the dtype that transformers gives a model whose config has none."""
    names = stored if format == "pytorch" else sorted(stored)
    return next((stored[name].dtype for name in names if stored[name].dtype in CASTABLE), "float32")


def _join_torchao_parts(tensors: dict[str, Any], metadata: dict[str, str]) -> dict[str, Any]:
    from torchao.prototype.safetensors import safetensors_support  # type: ignore[import-untyped]

    if "tensor_names" not in metadata:
        raise FormatError(
            "the checkpoint's metadata does not describe its torchao weights; load the model with "
            "from_pretrained, and save it with save_model"
        )
    weights, others = safetensors_support.unflatten_tensor_state_dict(tensors, metadata)
    return {**others, **weights}
