"""`distributed.load`, in which the ranks of a group share one download.

Collectives block, so each call runs them in order on one thread of its own. However the load ends,
the rank calls `Ranks.exchange_errors` once. That call tells the other ranks about a failure, so
that none of them is left waiting in a collective.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.docstrings import set_public_module, with_option_docs
from aiotensor.api.load import load_from
from aiotensor.api.options import URL, DeviceLike, DType, Framework, StorageOptions, Transform
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.tasks import run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.distributed._shared_transfer import SharedTransfer
from aiotensor.distributed._versions import OpenedVersion, identify_by_content, needs_hashing
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.session import ReadSession, check_one_version
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Rename, Select, Selection, Slices
from aiotensor.pipeline.wanted import Wanted
from aiotensor.tensors.options import (
    CudaContext,
    TensorOptions,
    current_cuda_context,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from aiotensor.distributed._ranks import Ranks

_groups_in_use: set[object] = set()


@with_option_docs
@public_call
async def load(
    url: URL,
    group: ProcessGroup | None = None,
    *,
    device: DeviceLike = "cpu",
    root: str | None = None,
    select: Select = None,
    slices: Slices = None,
    rename: Rename = None,
    transform: Transform = None,
    dtype: DType = None,
    flat: bool = False,
    framework: Framework = "torch",
    mmap: bool = False,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Load a checkpoint on every rank of a process group, fetching each byte only once.

    Every rank of the group must make this call. Each batch is fetched by one rank and broadcast
    as it is stored, so every rank decrypts and verifies all that it returns. Either all ranks get
    the same version of the checkpoint, or all ranks raise an error. Nothing else may use the group
    until the call returns.

    All ranks must pass the same `mmap` and `verify`. If their other options or their budgets lead
    to different reads, each rank fetches its own data. In all other ways, this is like
    `aiotensor.load`.

    Args:
        group: The `torch.distributed` process group. None means the default group.

    Returns:
        The tree that was saved. With `flat`, `select`, `slices` or `rename`, a dict of
        tensors by flat name.

    Raises:
        SourceChangedError: The ranks opened different checkpoints, or different versions.
            Identical copies of a local file count as one version.
        TransportError: The store failed, or another rank died or timed out. With NCCL, a
            rank's death by default ends the other ranks' processes instead.
        AiotensorError: Any other error of `aiotensor.load`. If it occurred on another rank,
            the message names that rank.
        TypeError, ValueError: An argument is wrong on some rank, `torch.distributed` is not
            initialized, or another load is using the group.

    Example:
        # On every rank, after torch.distributed.init_process_group:
        if torch.distributed.get_rank() == 0:
            await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot")
        torch.distributed.barrier()
        state = await aiotensor.distributed.load("model.aiot")
    """
    cuda_context = current_cuda_context()
    async with AsyncExitStack() as stack:
        stack.enter_context(_exclusive_use_of(group))
        thread = ThreadPool("collectives", 1)
        stack.callback(thread.shutdown)
        joining = asyncio.create_task(thread.run(_create_ranks, group, cuda_context))
        try:
            # Shielded, because a cancelled rank needs `ranks` to tell the other ranks.
            ranks = await run_shielded(joining)
            check_flags(flat=flat, mmap=mmap)
            tensor_options = TensorOptions(
                device=device,
                dtype=dtype,
                framework=framework,
                transform=transform,
                progress=progress,
            )
            open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16, trust)
            wanted = Wanted(select, slices)
            async with open_session(url, open_options, client, storage_options, wanted) as session:
                num_fetching_ranks = await _check_ranks_agree(session, mmap, ranks, thread)
                if not mmap:
                    session.transfer_factory = partial(
                        SharedTransfer, ranks, thread, num_fetching_ranks
                    )
                selection = Selection(wanted.select, slices, rename, flat)
                state = await load_from(session, selection, tensor_options, mmap)
        except BaseException as error:
            if joining.exception():  # this rank has no way to reach the others
                raise
            remote_error = await thread.run_shielded(joining.result().exchange_errors, error)
            if remote_error and isinstance(error, Exception) and not _is_local_error(error):
                raise remote_error from None
            raise
        if remote_error := await thread.run_shielded(ranks.exchange_errors, None):
            raise remote_error
        return state


set_public_module("aiotensor.distributed", load)


@contextmanager
def _exclusive_use_of(group: object) -> Iterator[None]:
    """Refuse a second load on the group, whose collectives would interleave with the first's."""
    if group is not None:
        from torch import distributed  # the caller has a group, so torch is already imported

        group = None if group is distributed.group.WORLD else group
    if group in _groups_in_use:
        raise ValueError("another load is using the group; await it first, or pass another group")
    _groups_in_use.add(group)
    try:
        yield
    finally:
        _groups_in_use.remove(group)


def _create_ranks(group: object, cuda_context: CudaContext) -> Ranks:
    from aiotensor.distributed._ranks import Ranks  # imports torch, so only in a worker

    return Ranks(group, cuda_context)


def _is_local_error(error: Exception) -> bool:
    """Return True if the error arose on this rank, and does not just signal another's failure."""
    from aiotensor.distributed._ranks import OtherRankFailedError

    return not isinstance(error, OtherRankFailedError)


async def _check_ranks_agree(
    session: ReadSession, mmap: bool, ranks: Ranks, thread: ThreadPool
) -> int:
    """Check that all ranks opened the same checkpoint in the same way.

    Returns the number of ranks that may fetch. That is 1 if the store reports no versions, because
    nothing then proves that all ranks would read the same bytes.
    """
    report = (OpenedVersion.of(session), (mmap, session.verifying))
    reports = await thread.run(ranks.all_gather, report)
    if len({options for _, options in reports}) > 1:
        raise ValueError("all ranks must give the same mmap and verify")
    versions = [version for version, _ in reports]
    identities = [version.identity for version in versions]
    if needs_hashing(versions):
        identities = await thread.run(ranks.all_gather, await identify_by_content(session))
    check_one_version(identities, session.opened.url)
    return ranks.world_size if all(identity.proves_same_content for identity in identities) else 1
