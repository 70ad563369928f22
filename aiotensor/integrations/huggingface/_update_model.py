"""`update_model`, which replaces the weights of a live transformers model in one step."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient
from aiotensor.api.commit_lock import Lock, check_lock
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.load_into import LoadReport
from aiotensor.api.options import URL, StorageOptions
from aiotensor.core.calls import public_call
from aiotensor.integrations.huggingface._files import (
    ADAPTER_CONFIG,
    CONFIG,
    open_model,
    read_files,
    read_tensors,
)
from aiotensor.integrations.huggingface._worker import worker_for
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.patch import prepare_patches
from aiotensor.pipeline.open_options import Verify
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    import torch

    from aiotensor.integrations.huggingface._swapping import Swap


@with_option_docs
@public_call
async def update_model(
    model: torch.nn.Module,
    url: URL,
    *,
    lock: Lock = None,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
    **overrides: Any,
) -> LoadReport:
    """Replace all the weights of a transformers model together, or none of them.

    The new weights are first fetched, verified and converted in host memory, while the model goes
    on serving. A failure or a cancellation at that stage leaves the model untouched. They are then
    copied into the model while `lock` is held, and a copy that has begun is always finished.

    The model's tensors keep their addresses, devices and dtypes. Its config, its generation config
    and its adapters stay as they are.

    If the new version is a delta and the model holds one of its bases, only the changes are
    fetched, and no copy of the weights is made. Weights that have to be cast or fused are read
    whole, through the delta's bases.

    Args:
        model: A transformers model, or a PEFT model whose adapters are not merged.
        url: The new version: an .aiot file, or a model folder on any store. If it has a
            config, that must describe the same architecture as the model's.
        lock: A lock to hold during the copy, such as an `asyncio.Lock` or a
            `threading.Lock`. The blocking call refuses an `asyncio.Lock`. Without a lock,
            the copy is one step that blocks the event loop.
        **overrides: The settings of the config that were overridden in `load_model`.

    Returns:
        A `LoadReport`. Its `unexpected` lists stored tensors that the model does not use, such
        as another head. Its `missing` lists weights that the architecture never stores.

    Raises:
        MismatchError: The checkpoint has another architecture, other shapes or other ties,
            or it holds an adapter.
        WrongKeyError: None of the keys opens the checkpoint.
        AiotensorError: The checkpoint cannot be read, as for `aiotensor.load`.
        ImportError: transformers is not installed.
        TypeError, ValueError: An argument is wrong, or the model is quantized, is offloaded
            or has a merged adapter.

    Example:
        from aiotensor.integrations import huggingface
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(n_layer=1, n_head=1, n_embd=8)
        await huggingface.save_model(GPT2LMHeadModel(config), "next.aiot")
        report = await huggingface.update_model(GPT2LMHeadModel(config), "next.aiot")
        assert "lm_head.weight" in report.loaded
    """
    check_lock(lock, atomic=True)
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
            files = await read_files(checkpoint, CONFIG, ADAPTER_CONFIG)
            swap = await worker.run(_new_swap, model, checkpoint.tensors, files, overrides)
            if checkpoint.bases:
                session = checkpoint._session
                candidates = await worker.run(swap.find_patches, session.catalog.entries)
                swap.keep_patches(await prepare_patches(session, candidates, progress))
                progress = progress if swap.dtypes else None  # the patches have reported theirs
            tensors = await read_tensors(
                checkpoint,
                select=swap.dtypes.__contains__,
                dtype=lambda name, _: swap.dtypes[name],
                progress=progress,
            )
        await worker.run(swap.stage, tensors)
        if lock is None:
            worker.commit_blocking(swap.commit)
        else:
            await worker.commit(swap.commit, lock)
        await worker.run_now(swap.release)
        return replace(swap.report, digest=checkpoint.digest, metadata=checkpoint.metadata)


def _new_swap(*args: Any) -> Swap:
    from aiotensor.integrations.huggingface._swapping import Swap  # only in a worker

    return Swap(*args)
