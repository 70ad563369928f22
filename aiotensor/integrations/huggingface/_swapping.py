"""Checks and converts new weights for a live model, and then copies them in.

`from_pretrained` is not used here. It would change torch's default dtype under the requests that
the model is serving, and it knows neither the live model's dtypes nor its adapters.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from aiotensor.api.load_into import LoadReport
from aiotensor.core.errors import MismatchError, SourceChangedError
from aiotensor.core.warnings import list_names, warn
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.integrations.huggingface import _adapters, _config
from aiotensor.integrations.huggingface._building import quantization_method
from aiotensor.integrations.huggingface._files import CONFIG
from aiotensor.integrations.huggingface._weights import CASTABLE, Conversion, mismatch
from aiotensor.modules.matching import TensorPair
from aiotensor.modules.patching import ModulePatches
from aiotensor.modules.slots import Slot, find_slots
from aiotensor.pipeline.load.patch import Patch
from aiotensor.tensors.options import current_cuda_context

# Settings that may differ between two versions of a model, because they are about its origin, its
# training or the form of its results. Any other setting may change what the weights mean.
_FREE_SETTING = re.compile(
    r"""
      _name_or_path | architectures | auto_map | dtype | transformers_version | label2id
    | use_cache | return_dict | output_(attentions|hidden_states|router_logits) | .*_token_ids?
    | .*(dropout|pdrop|layerdrop|drop_path|initializer|_loss_coef|checkpointing).* | init_std
    | problem_type | pretraining_tp | task_specific_params
    """,
    re.VERBOSE,
)
# Older versions of transformers stored these buffers, which are now computed.
_OUTDATED_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
_WAY_OUT = "update_model needs the same architecture and sizes; use load_model for another model"


class Swap:
    """One update of a live model. Only `commit` changes the model.

    Attributes:
        dtypes: The stored tensors to read, and the dtype to read each as. None keeps its dtype.
        report: What `update_model` returns.
    """

    def __init__(
        self,
        model: Any,
        stored: Mapping[str, TensorInfo],
        files: dict[str, bytes],
        overrides: dict[str, Any],
    ) -> None:
        self._model = _adapters.base_model(model)
        _config.refuse_adapter(files, list(stored))
        self._weights = _adapters.base_weights(self._model)
        self._check_model()
        if CONFIG in files:
            self._check_config(files, overrides)
        self._conversion = Conversion(self._model, self._weights, stored)
        self.report = self._check_names(self._conversion.preview(stored), CONFIG in files)
        self.dtypes = {
            name: self._dtype_for(name, stored[name], self._weights[target].dtype)
            for name, target in self._conversion.targets.items()
        }
        self._staged: dict[str, torch.Tensor] = {}
        self._patches: ModulePatches | None = None
        self._stored_names: dict[Slot, list[str]] = defaultdict(list)

    def find_patches(self, entries: Mapping[str, TensorEntry]) -> list[Patch]:
        """Return a patch to try for each weight that is stored just as the model holds it."""
        slots = {id(slot.tensor): slot for slot in find_slots(self._model).slots.values()}
        for name, target in self._conversion.targets.items():
            if slot := slots.get(id(self._weights[target])):
                self._stored_names[slot].append(name)
        pairs, excluded = [], set()
        for slot, names in self._stored_names.items():
            pairs.append(TensorPair(names[0], slot, entries[names[0]], None))
            is_computed = any(map(self._conversion.is_computed, names))
            if is_computed or len({entries[name] for name in names}) > 1:
                excluded.add(slot)
        self._patches = ModulePatches(pairs, excluded, current_cuda_context())
        return self._patches.patches

    def keep_patches(self, patches: list[Patch]) -> None:
        """Use the patches that have passed their checks, instead of reading those tensors."""
        assert self._patches
        self._patches.keep(patches)
        for slot in self._patches.slots:
            for name in self._stored_names[slot]:
                del self.dtypes[name]

    def stage(self, tensors: dict[str, torch.Tensor]) -> None:
        """Convert the stored tensors to the model's layout, and keep one for each tied weight."""
        converted = self._conversion.apply(tensors)
        for names in _tied_names(self._weights):
            present = [name for name in names if name in converted]
            if not all(torch.equal(converted[present[0]], converted[n]) for n in present[1:]):
                raise MismatchError(
                    f"the model ties {list_names(present)}, but the checkpoint has different "
                    f"values for them; {_WAY_OUT}"
                )
            if present:
                self._staged[present[0]] = converted[present[0]]

    def commit(self) -> None:
        """Copy the staged weights into the model, unless it has changed since the checks."""
        _adapters.refuse_merged(self._model)
        live = _adapters.base_weights(self._model)
        for name, staged in self._staged.items():
            if name not in live or live[name].shape != staged.shape or live[name].is_meta:
                raise SourceChangedError(f"the model's {name!r} was replaced during the update")
        if self._patches:
            self._patches.check_unchanged()
            self._patches.apply()
        # Unlike `no_grad`, this also allows writing to a model that was made in inference mode.
        with torch.inference_mode():
            for name, staged in self._staged.items():
                live[name].copy_(staged)

    def release(self) -> None:
        """Free the staged weights, which would stall the event loop if it did that."""
        self._staged.clear()
        self._patches = None

    def _check_model(self) -> None:
        if method := quantization_method(self._model.config):
            raise ValueError(
                f"update_model cannot write to a model that is quantized with {method}; "
                "load the new version with load_model"
            )
        plain = (torch.Tensor, torch.nn.Parameter)
        if names := [n for n, w in self._weights.items() if w.is_meta or type(w) not in plain]:
            raise ValueError(
                f"update_model cannot write to {list_names(names)}, which are offloaded, sharded "
                "or quantized; load the new version with load_model"
            )
        _adapters.refuse_merged(self._model)
        for name, config in getattr(self._model, "peft_config", {}).items():
            if method := _adapters.base_changing_method(config):
                raise ValueError(
                    f"the adapter {name!r} needs the changes that {method} made to the base "
                    f"weights, which an update would undo; {_adapters.HOW_TO_CONVERT}"
                )
            if getattr(config, "bias", "none") != "none":
                warn(
                    f"the adapter {name!r} keeps its trained biases in the base model, so the "
                    "update has replaced them; call load_adapter again to get them back"
                )

    def _check_config(self, files: dict[str, bytes], overrides: dict[str, Any]) -> None:
        live = self._model.config
        config = _config.read_config(files, type(live), overrides)
        _config.loader_options(type(self._model), config, overrides)
        if method := quantization_method(config):
            raise MismatchError(f"the checkpoint is quantized with {method}; use load_model")
        if config.model_type != live.model_type:
            raise MismatchError(
                f"the checkpoint has the model type {config.model_type!r}, and the model has "
                f"{live.model_type!r}; {_WAY_OUT}"
            )
        if differences := _differences(config.to_dict(), live.to_dict()):
            lines = [f"{CONFIG} does not describe the model:", *differences[:10], _WAY_OUT]
            lines.append("if you overrode these settings in load_model, override them here too")
            raise MismatchError("\n  ".join(lines))

    def _check_names(self, preview: dict[str, torch.Tensor], has_config: bool) -> LoadReport:
        ties = _tied_names(self._weights)
        absent = [name for names in ties if preview.keys().isdisjoint(names) for name in names]
        missing = _unmatched(absent, self._model._keys_to_ignore_on_load_missing or ())
        known_extras = [*(self._model._keys_to_ignore_on_load_unexpected or ()), *_OUTDATED_BUFFERS]
        unexpected = _unmatched(self._conversion.unexpected, known_extras)
        shapes = [
            (name, preview[name].shape, weight.shape)
            for name, weight in self._weights.items()
            if name in preview and preview[name].shape != weight.shape
        ]
        # With an equal config, extra tensors belong to another head. Without a config, they may
        # be the only sign of a larger model.
        if missing or shapes or (unexpected and not has_config):
            what = type(self._model).__name__
            raise mismatch(what, _WAY_OUT, missing=missing, unexpected=unexpected, shapes=shapes)
        return LoadReport(
            [name for name in self._weights if name not in absent], absent, unexpected
        )

    def _dtype_for(self, name: str, stored: TensorInfo, live: torch.dtype) -> torch.dtype | None:
        if live not in CASTABLE.values():
            return None
        if stored.dtype not in CASTABLE:
            raise MismatchError(f"{name!r} is stored as {stored.dtype}, not {live}; {_WAY_OUT}")
        return live


def _tied_names(weights: Mapping[str, torch.Tensor]) -> Iterable[list[str]]:
    """Return the names of each distinct weight."""
    names = defaultdict(list)
    for name, weight in weights.items():
        names[id(weight)].append(name)
    return names.values()


def _unmatched(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _differences(stored: dict[Any, Any], live: dict[Any, Any], prefix: str = "") -> list[str]:
    """Describe the settings that both configs have, and that have to be equal but are not."""
    found = []
    for key, value in stored.items():
        if key not in live or _FREE_SETTING.fullmatch(str(key)):
            continue
        if isinstance(value, dict) and isinstance(live[key], dict):
            found += _differences(value, live[key], f"{prefix}{key}.")
        elif _as_json_would(value) != _as_json_would(live[key]):
            found.append(f"{prefix}{key} is {value!r}, but the model has {live[key]!r}")
    return found


def _as_json_would(value: object) -> object:
    """Make a value comparable with its copy from a file, where tuples are lists."""
    if isinstance(value, list | tuple):
        return list(map(_as_json_would, value))
    return "NaN" if value != value else value
