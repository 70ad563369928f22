"""Loads a checkpoint into a worker's model, and remembers which one the model holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from aiotensor import TensorInfo
from aiotensor.core.errors import error_context
from aiotensor.integrations.vllm import _matching
from aiotensor.integrations.vllm._settings import Settings
from aiotensor.integrations.vllm._versions import Weights, check_config

if TYPE_CHECKING:
    import torch


@dataclass
class LoadedModel:
    """What a model was loaded from. Reloads and updates are checked against it.

    Attributes:
        settings: The checkpoint that the model holds now, with its version.
        folder: The folder from which vLLM read the config.
        tensors: The tensors of the checkpoint that the model started with.
        ties: `{name: first name}` for each further name of a parameter.
        can_reload: False if vLLM would give wrong answers after loading weights a second time.
    """

    settings: Settings
    folder: str
    tensors: Mapping[str, TensorInfo]
    ties: dict[str, str]
    can_reload: bool

    @contextmanager
    def open_replacement(self, settings: Settings) -> Iterator[Weights]:
        """Open a checkpoint, and raise before any tensor is read if it does not fit the model."""
        if not self.can_reload:
            raise ValueError(
                "on a CPU, vLLM gives wrong answers after the weights of a mixture of experts "
                "have been replaced; start a new engine instead"
            )
        with _open_weights(settings, self.folder, self.ties) as weights:
            _matching.check_same_tensors(self.tensors, weights.checkpoint.tensors, self.ties)
            yield weights

    def reread(self, folder: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Return the weights for vLLM's `reload_weights`, whose model is now `folder`."""
        settings = self.settings
        if folder != self.folder or settings.url == folder:
            # As with vLLM's own loader, a reload takes whatever a model folder holds now.
            settings = settings.for_folder(folder)
        # vLLM takes the model apart before it asks for the first tensor. Opening the checkpoint
        # now means that a wrong key or a replaced object leaves the model whole.
        cleanup = ExitStack()
        weights = cleanup.enter_context(self.open_replacement(settings))

        def read() -> Iterator[tuple[str, torch.Tensor]]:
            with cleanup:
                yield from weights
            self.settings, self.folder = replace(settings, version=weights.finish()), folder

        return read()


# vLLM makes a new loader for each reload, so the loader cannot keep this.
loaded_models: WeakKeyDictionary[torch.nn.Module, LoadedModel] = WeakKeyDictionary()


@contextmanager
def _open_weights(settings: Settings, folder: str, ties: dict[str, str]) -> Iterator[Weights]:
    with error_context(settings.read_url()), settings.open() as checkpoint:
        weights = Weights(checkpoint, settings.version, ties)
        if settings.check_config:
            check_config(checkpoint, folder)
        yield weights


def end_failed_reload(model: torch.nn.Module, model_config: Any) -> None:
    """Put the model together again if its last reload stopped halfway. Call this before a reload.

    vLLM keeps the parts of unfinished layers, and would mix them into the next load.
    """
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

    finalize_layerwise_reload(model, model_config)


def load(
    model: torch.nn.Module,
    settings: Settings,
    folder: str,
    *,
    is_quantized: bool = False,
    is_on_cpu: bool = False,
) -> None:
    """Stream a checkpoint into a new model, whose config vLLM read from `folder`."""
    if getattr(model, "secondary_weights", None):
        raise ValueError(
            f"{type(model).__name__} takes some of its weights from a second checkpoint, which "
            "aiotensor's loader does not support; use another load_format"
        )
    ties = _matching.find_ties(model)
    # vLLM 0.32 rearranges the experts for its CPU kernels only after the first load.
    has_experts = any(name.endswith("w13_weight") for name, _ in model.named_parameters())
    can_reload = not (is_on_cpu and has_experts)
    with _open_weights(settings, folder, ties) as weights:
        if settings.check_missing:
            _matching.load_all(model, weights, is_quantized=is_quantized)
        else:
            model.load_weights(weights)  # type: ignore[operator]
        settings = replace(settings, version=weights.finish())
        tensors = weights.checkpoint.tensors
    loaded_models[model] = LoadedModel(settings, folder, tensors, ties, can_reload)
