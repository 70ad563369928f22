"""`load_model`, which creates a transformers model from a checkpoint and its config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, DeviceLike, StorageOptions
from aiotensor.core.calls import public_call
from aiotensor.integrations.huggingface._files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    open_model,
    read_files,
    read_tensors,
)
from aiotensor.integrations.huggingface._worker import worker_for
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.open_options import Verify
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    import torch

    from aiotensor.integrations.huggingface._building import Builder


@with_option_docs
@public_call
async def load_model(
    url: URL,
    cls: type | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: DeviceLike = "cpu",
    initialize: str | Sequence[str] = (),
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
    **overrides: Any,
) -> Any:
    """Load a transformers model, with its config and its generation config.

    The result equals that of `from_pretrained`, except that a missing weight is an error. The
    model uses the memory that the tensors were read into, so there is no second copy. Code in the
    model's files is never run.

    The model is built in a thread. For that moment, transformers sets torch's default dtype, for
    the whole process, to the model's.

    Args:
        url: The model: an .aiot file that has its config, or a model folder on any store.
        cls: An Auto class such as `AutoModelForCausalLM`, or a model class. By default, it is
            the architecture that the config names.
        dtype: The model's dtype. By default, it is the config's, or else that of the weights.
            Modules that transformers keeps in float32 stay in float32.
        initialize: The weights that may be missing or have another shape, and then start
            from random values. Pass names or globs, such as "classifier.*" for a new head.
        **overrides: Settings of the config to change, such as `num_labels=3`, and arguments
            of the model's class. `attn_implementation`, `experts_implementation` and
            `use_kernels` go to `from_pretrained`. `use_kernels` is false by default.

    Returns:
        The model, in evaluation mode.

    Raises:
        MismatchError: A weight is missing or has the wrong shape, or the checkpoint holds an
            adapter.
        NotFoundError: Nothing is stored at the URL, or the model has no config.json.
        FormatError: The config is invalid, the architecture or the quantization method is
            unknown, or the model needs its own code.
        WrongKeyError: None of the keys opens the checkpoint.
        AiotensorError: The checkpoint cannot be read, as for `aiotensor.load`.
        ImportError: transformers is not installed.
        TypeError, ValueError: An argument is wrong.

    Example:
        from aiotensor.integrations import huggingface
        from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        await huggingface.save_model(model, "model.aiot")
        model = await huggingface.load_model("model.aiot", AutoModelForCausalLM, dtype="bfloat16")
    """
    globs = [initialize] if isinstance(initialize, str) else initialize
    if not isinstance(globs, Sequence) or not all(isinstance(glob, str) for glob in globs):
        raise TypeError("initialize must be a name, a glob or a list of them")
    with worker_for(url) as worker:
        await worker.require("transformers")
        async with open_model(
            url,
            verify=verify,
            expect=expect,
            trust=trust,
            key=key,
            client=client,
            storage_options=storage_options,
        ) as checkpoint:
            files = await read_files(checkpoint, CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG)
            builder = await worker.run(_new_builder, checkpoint, files, cls, dtype, overrides)
            tensors = await read_tensors(
                checkpoint,
                device=device,
                dtype=lambda name, _: builder.casts.get(name),
                progress=progress,
            )
        return await worker.run(builder.build, tensors, list(globs))


def _new_builder(*args: Any) -> Builder:
    from aiotensor.integrations.huggingface._building import Builder  # only in a worker

    return Builder(*args)
