"""A model loader for vLLM, and live weight updates.

    engine_args             The arguments that start an engine from a model on any store.
    update_weights          Replace the weights of a running `LLM`.
    update_weights_async    The same for an `AsyncLLM`, which may be answering requests.
    WorkerExtension         What the updates call in each worker.
    register                The plugin that adds `load_format="aiotensor"`. vLLM calls it.

Importing this package imports neither vLLM nor torch.

Example:
    llm = LLM(**engine_args("s3://bucket/v1.aiot", key_file="model.key"))
    update_weights(llm, "s3://bucket/v2.aiot")
"""

from aiotensor.integrations.vllm._engine import engine_args, register
from aiotensor.integrations.vllm._update import update_weights, update_weights_async
from aiotensor.integrations.vllm._worker import WorkerExtension

__all__ = [
    "WorkerExtension",
    "engine_args",
    "register",
    "update_weights",
    "update_weights_async",
]
