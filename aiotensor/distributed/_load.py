"""`distributed.load`."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor._keys import Keys
from aiotensor._load import load_mapped, load_with, request_maker
from aiotensor._opening import Opening
from aiotensor._options import (
    URL,
    AnyClient,
    Device,
    DType,
    Framework,
    Rename,
    Select,
    Slices,
    StorageOptions,
    Transform,
    Verify,
)
from aiotensor._reading import Reading, check_one_version
from aiotensor._tasks import uninterrupted
from aiotensor._tracebacks import forgetful
from aiotensor._workers import Workers
from aiotensor.distributed._sharing import SharedTransfer
from aiotensor.drivers.options import check_flags
from aiotensor.pipeline import caller
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from aiotensor.distributed._ranks import Ranks

_groups_in_use: set[object] = set()


@forgetful
async def load(
    url: URL,
    group: "ProcessGroup | None" = None,
    *,
    device: Device = "cpu",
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
    origin = caller.current()
    async with AsyncExitStack() as stack:
        stack.enter_context(_alone_on(group))
        stack.callback((thread := Workers("collectives", 1)).shutdown)
        joining = asyncio.create_task(thread.run(_ranks_of, group, origin))
        try:
            ranks = await uninterrupted(joining)  # or a cancelled rank could not tell the others
            check_flags(flat=flat, mmap=mmap)
            delivery = Delivery(
                device=device,
                dtype=dtype,
                framework=framework,
                transform=transform,
                progress=progress,
            )
            opening = Opening(
                root, verify, expect, key, format, u16_as_bfloat16, client, storage_options
            )
            async with opening.open(url) as reading:
                fetching_ranks = await _agree(reading, mmap, ranks, thread)
                if not mmap:
                    reading.make_transfer = partial(SharedTransfer, ranks, thread, fetching_ranks)
                make = request_maker(reading, delivery, flat, select, slices, rename)
                state = await (load_mapped if mmap else load_with)(reading, make, progress)
        except BaseException as error:
            if joining.exception():
                raise
            others = await thread.finish(joining.result().conclude, error)
            if others and isinstance(error, Exception) and not _is_our_own(error):
                raise others from None
            raise
        if others := await thread.finish(ranks.conclude, None):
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


def _ranks_of(group: object, origin: caller.Caller) -> "Ranks":
    from aiotensor.distributed._ranks import Ranks  # imports torch, so only in a worker

    return Ranks(group, origin)


def _is_our_own(error: Exception) -> bool:
    from aiotensor.distributed._ranks import OtherRankFailedError

    return not isinstance(error, OtherRankFailedError)


async def _agree(reading: Reading, mmap: bool, ranks: "Ranks", thread: Workers) -> int:
    """Gives how many ranks may fetch: just one, if nothing shows that all have the same object."""
    identity = reading.identity()
    everyone = await thread.run(ranks.gather, (identity, (mmap, reading.verifying)))
    if len({options for _, options in everyone}) > 1:
        raise ValueError("all ranks must give the same mmap and verify")
    check_one_version([identity for identity, _ in everyone], reading.opened.url)
    return ranks.count if identity.is_proof else 1
