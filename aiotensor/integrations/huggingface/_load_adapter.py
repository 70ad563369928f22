"""`load_adapter`, which adds a PEFT adapter to a model or replaces one."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient
from aiotensor.api.commit_lock import Lock, check_lock
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.calls import public_call
from aiotensor.integrations.huggingface._files import (
    ADAPTER_CONFIG,
    CONFIG,
    open_model,
    read_files,
    read_tensors,
)
from aiotensor.integrations.huggingface._worker import in_turn, worker_for
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.open_options import Verify
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    import torch

    from aiotensor.integrations.huggingface._attaching import Attachment


@with_option_docs
@public_call
async def load_adapter(
    model: torch.nn.Module,
    url: URL,
    name: str = "default",
    *,
    lock: Lock = None,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Add a PEFT adapter to a model, or replace the adapter that has the same name.

    The adapter is first fetched and verified, while the model goes on serving. It is then attached
    in a thread, while `lock` is held. A failure leaves the model as it was.

    A model's first adapter becomes active, and a replacement is active if the old adapter was.
    To switch to any other, call the PEFT model's `set_adapter`.

    Args:
        model: A transformers model, or a PEFT model whose adapters are not merged. It is
            changed in place.
        url: The adapter: an .aiot file that has its config, or an adapter folder on any store.
        name: The name of the adapter in the model.
        lock: A lock to hold while the model changes, such as an `asyncio.Lock` or a
            `threading.Lock`. The blocking call refuses an `asyncio.Lock`. Without a lock,
            nothing else may use the model until the call returns.

    Returns:
        The PEFT model, in evaluation mode. It is `model` itself if that is a PEFT model.

    Raises:
        MismatchError: The adapter does not fit the model, or has missing or unexpected weights.
        NotFoundError: Nothing is stored at the URL, or there is no adapter_config.json.
        FormatError: The adapter's config is invalid, or its method is not supported.
        WrongKeyError: None of the keys opens the checkpoint.
        AiotensorError: The checkpoint cannot be read, as for `aiotensor.load`.
        ImportError: transformers or PEFT is not installed.
        TypeError, ValueError: An argument is wrong, or the model has a merged adapter.

    Example:
        from aiotensor.integrations import huggingface
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(n_layer=1, n_head=1, n_embd=8)
        trained = get_peft_model(GPT2LMHeadModel(config), LoraConfig(fan_in_fan_out=True))
        await huggingface.save_model(trained, "adapter.aiot")
        model = await huggingface.load_adapter(GPT2LMHeadModel(config), "adapter.aiot")
    """
    check_lock(lock, atomic=True)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if not name or "." in name:
        raise ValueError(f"name must not be empty or have a dot, as {name!r} does")
    with worker_for(url) as worker:
        await worker.require("transformers", "peft")
        async with open_model(
            url,
            verify=verify,
            expect=expect,
            trust=trust,
            key=key,
            client=client,
            storage_options=storage_options,
        ) as checkpoint:
            files = await read_files(checkpoint, ADAPTER_CONFIG, CONFIG)
            attachment = await worker.run(_new_attachment, model, name, files, checkpoint.tensors)
            tensors = await read_tensors(checkpoint, progress=progress)
        task = asyncio.current_task()
        assert task
        earlier_cancellations = task.cancelling()
        commit = partial(
            attachment.commit, tensors, lambda: task.cancelling() > earlier_cancellations
        )
        await worker.commit(partial(in_turn, commit), lock)
        return attachment.model


def _new_attachment(*args: Any) -> Attachment:
    from aiotensor.integrations.huggingface._attaching import Attachment  # only in a worker

    return Attachment(*args)
