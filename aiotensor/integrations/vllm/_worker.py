"""The workers' side of an update, and the replies that they send.

A worker's exception would reach the caller only as text, and would hide what the other workers
did. So each method returns a reply instead: a dict of plain values, which needs no pickling.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import aiotensor
from aiotensor.integrations.vllm._loading import LoadedModel, end_failed_reload, loaded_models
from aiotensor.integrations.vllm._settings import Settings

Reply = dict[str, Any]

_logger = logging.getLogger("aiotensor")
_ERROR_CLASSES: dict[str, type[Exception]] = {
    cls.__name__: cls
    for cls in [*vars(aiotensor).values(), TypeError, ValueError]
    if isinstance(cls, type) and issubclass(cls, Exception)
}


def _replying(method: Callable[..., Reply]) -> Callable[..., Reply]:
    """Make a method return its exception as a reply."""

    @wraps(method)
    def call(*args: Any) -> Reply:
        try:
            return method(*args)
        except Exception as error:
            kind = type(error).__name__
            if kind not in _ERROR_CLASSES:
                _logger.exception("an update failed")
                return {"error": "RuntimeError", "message": f"{kind} in a worker: {error}"}
            names = [name for name in ("url", "missing", "unexpected") if hasattr(error, name)]
            attributes = {name: getattr(error, name) for name in names}
            return {"error": kind, "message": Exception.__str__(error), "attributes": attributes}

    return call


def error_in(replies: list[Reply]) -> Exception | None:
    """Return the exception of the first worker that failed, or None."""
    for reply in replies:
        if "error" in reply:
            error = _ERROR_CLASSES.get(reply["error"], RuntimeError)(reply["message"])
            vars(error).update(reply.get("attributes", {}))
            return error
    return None


class WorkerExtension:
    """The methods that `update_weights` calls in vLLM's workers. Do not call them yourself.

    `engine_args` names this class as `worker_extension_cls`. vLLM takes only one extension, so if
    you have your own, derive it from this class.
    """

    @_replying
    def aiotensor_describe(self) -> Reply:
        """Return the settings of the checkpoint that the model holds, and the model's ties."""
        loaded = _loaded_model(self)
        return {"settings": loaded.settings.to_dict(), "ties": loaded.ties}

    @_replying
    def aiotensor_check(self, settings: dict[str, Any]) -> Reply:
        """Check that this worker can open a checkpoint, and that it fits the model."""
        with _loaded_model(self).open_replacement(Settings(**settings)) as weights:
            return {"version": weights.version}

    def aiotensor_load(self, settings: dict[str, Any]) -> Reply:
        """Stream a checkpoint into the model. The reply says whether the model was `written` to."""
        progress = {"written": False}
        return _load(self, Settings(**settings), progress) | progress


def _loaded_model(worker: Any) -> LoadedModel:
    if (loaded := loaded_models.get(worker.get_model())) is None:
        raise ValueError("the engine must be started with load_format='aiotensor' to be updated")
    return loaded


@_replying
def _load(worker: Any, settings: Settings, progress: dict[str, bool]) -> Reply:
    from vllm.config import set_current_vllm_config

    loaded, model = _loaded_model(worker), worker.get_model()
    with loaded.open_replacement(settings) as weights, set_current_vllm_config(worker.vllm_config):
        progress["written"] = True
        end_failed_reload(model, worker.model_config)
        worker.reload_weights(weights_iterator=weights)
        _refresh_tied_layers(model, loaded.ties)
        loaded.settings = replace(settings, version=weights.finish())
    return {"version": weights.version}


def _refresh_tied_layers(model: Any, ties: dict[str, str]) -> None:
    """Make each output layer that is tied to an embedding use that embedding's new values.

    vLLM's reload skips such a layer, because no tensor is loaded into it. On a CPU the layer
    computes with a rearranged copy of its weight, which would keep the old values.
    """
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    for name in ties:
        layer = model.get_submodule(name.rpartition(".")[0])
        if isinstance(method := getattr(layer, "quant_method", None), UnquantizedEmbeddingMethod):
            method.process_weights_after_loading(layer)
