"""`distributed.load`."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.load import load_from
from aiotensor.api.options import URL, DeviceLike, DType, Framework, StorageOptions, Transform
from aiotensor.core.checks import check_flags
from aiotensor.core.tasks import run_shielded
from aiotensor.core.threads import ThreadPool
from aiotensor.core.tracebacks import clears_frames
from aiotensor.distributed._sharing import SharedTransfer
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.load.session import ReadSession, check_one_version
from aiotensor.pipeline.open import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Rename, Select, Selection, Slices
from aiotensor.tensors.options import (
    CudaContext,
    TensorOptions,
    current_cuda_context,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from aiotensor.distributed._ranks import Ranks

_groups_in_use: set[object] = set()


@clears_frames
async def load(
    url: URL,
    group: "ProcessGroup | None" = None,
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
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Any:
    """As `aiotensor.load`, called by every rank of the group, which together fetch each byte once.

    All ranks get one version of the checkpoint, or all raise. Nothing else may use the group
    until it returns.

        state = await aiotensor.distributed.load("s3://models/model.aiot", device="cuda")
    """
    origin = current_cuda_context()
    async with AsyncExitStack() as stack:
        stack.enter_context(_alone_on(group))
        stack.callback((thread := ThreadPool("collectives", 1)).shutdown)
        joining = asyncio.create_task(thread.run(_ranks_of, group, origin))
        try:
            ranks = await run_shielded(joining)  # or a cancelled rank could not tell the others
            check_flags(flat=flat, mmap=mmap)
            tensor_options = TensorOptions(
                device=device,
                dtype=dtype,
                framework=framework,
                transform=transform,
                progress=progress,
            )
            open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16)
            async with open_session(url, open_options, client, storage_options) as session:
                fetching_ranks = await _agree(session, mmap, ranks, thread)
                if not mmap:
                    session.transfer_factory = partial(
                        SharedTransfer, ranks, thread, fetching_ranks
                    )
                selection = Selection(select, slices, rename, flat)
                state = await load_from(session, selection, tensor_options, mmap)
        except BaseException as error:
            if joining.exception():
                raise
            others = await thread.run_shielded(joining.result().conclude, error)
            if others and isinstance(error, Exception) and not _is_our_own(error):
                raise others from None
            raise
        if others := await thread.run_shielded(ranks.conclude, None):
            raise others
        return state


@contextmanager
def _alone_on(group: object) -> Iterator[None]:
    if group in _groups_in_use:
        raise ValueError("another load is using the group; await it first, or pass another group")
    _groups_in_use.add(group)
    try:
        yield
    finally:
        _groups_in_use.remove(group)


def _ranks_of(group: object, origin: CudaContext) -> "Ranks":
    from aiotensor.distributed._ranks import Ranks  # imports torch, so only in a worker

    return Ranks(group, origin)


def _is_our_own(error: Exception) -> bool:
    from aiotensor.distributed._ranks import OtherRankFailedError

    return not isinstance(error, OtherRankFailedError)


async def _agree(session: ReadSession, mmap: bool, ranks: "Ranks", thread: ThreadPool) -> int:
    """Gives how many ranks may fetch: just one, if nothing shows that all have the same object."""
    identity = session.identity()
    everyone = await thread.run(ranks.gather, (identity, (mmap, session.verifying)))
    if len({options for _, options in everyone}) > 1:
        raise ValueError("all ranks must give the same mmap and verify")
    check_one_version([identity for identity, _ in everyone], session.opened.url)
    return ranks.count if identity.is_proof else 1
