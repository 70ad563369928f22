"""The class behind `load_format="aiotensor"`. Importing this module registers it with vLLM."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.platforms import current_platform

from aiotensor import NotFoundError, SourceChangedError
from aiotensor.integrations.vllm import _loading
from aiotensor.integrations.vllm._settings import Settings


class AiotensorLoader(BaseModelLoader):  # type: ignore[misc]
    """Streams verified tensors from any store into a vLLM model."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._settings = Settings.from_extra_config(load_config.model_loader_extra_config)

    def download_model(self, model_config: Any) -> None:
        """Do nothing, because the weights are never stored on the way."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        """Create and fill the engine's model, or the draft model of speculative decoding."""
        # While some drafts are loaded, `vllm_config.model_config` is the draft's config.
        speculation = vllm_config.speculative_config
        target = speculation.target_model_config if speculation else vllm_config.model_config
        has_own_weights = model_config.model != target.model
        if has_own_weights:
            # A draft model is given the same extra config, but the URL is not that of its weights.
            self._settings = Settings(check_missing=self._settings.check_missing)
        model = super().load_model(
            vllm_config=vllm_config, model_config=model_config, prefix=prefix
        )
        is_draft = has_own_weights or model_config is not vllm_config.model_config
        if not is_draft:  # a draft model is not on every rank
            _check_ranks_agree(_loading.loaded_models[model].settings.version)
        return model

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        """Fill a model that has just been created."""
        settings, folder = self._settings, model_config.model
        if not settings.url and not settings.url_env:
            if not os.path.isdir(folder):
                raise NotFoundError(
                    f"the model {folder} is not a local folder; download it, or give the URL of "
                    "its weights as url in the loader's extra config"
                )
            settings = replace(settings, url=folder)
        _loading.load(
            model,
            settings,
            folder,
            is_quantized=model_config.quantization is not None,
            is_on_cpu=current_platform.is_cpu(),
        )

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Return the tensors of the checkpoint that the model holds, for `reload_weights`."""
        loaded = _loading.loaded_models[model]
        # vLLM has already put `weights_path` in the config. It belongs there only once it has been
        # loaded, or every reload after a failed one would read that path.
        folder, model_config.model = model_config.model, loaded.folder
        weights = loaded.reread(folder)
        _loading.end_failed_reload(model, model_config)

        def read() -> Iterator[tuple[str, torch.Tensor]]:
            yield from weights
            model_config.model = folder

        return read()


def _check_ranks_agree(version: str | None) -> None:
    """Raise if the ranks that share the model have read different versions of the checkpoint."""
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            versions = [None] * group.world_size
            torch.distributed.all_gather_object(versions, version, group=group.cpu_group)
            if len(set(versions)) > 1:
                raise SourceChangedError(
                    "the ranks read different versions of the checkpoint; start the engine again"
                )


register_model_loader("aiotensor")(AiotensorLoader)
