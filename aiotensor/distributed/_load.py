"""`distributed.load`."""

from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor._errors import SourceChangedError, blaming
from aiotensor._keys import Keys
from aiotensor._load import load_mapped, load_with, request_maker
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
from aiotensor._reading import Opening, Reading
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
        stack.callback((thread := Workers("collectives", 1)).shutdown)
        ranks = await thread.run(_ranks_of, group, origin)
        try:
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
                fetching_ranks = await _agree_on_version(reading, ranks, thread)
                if not mmap:
                    reading.make_transfer = partial(SharedTransfer, ranks, thread, fetching_ranks)
                make = request_maker(reading, delivery, flat, select, slices, rename)
                state = await (load_mapped if mmap else load_with)(reading, make, progress)
        except BaseException as error:
            others = await thread.finish(ranks.conclude, error)
            if others and isinstance(error, Exception) and not _is_our_own(error):
                raise others from None
            raise
        if others := await thread.finish(ranks.conclude, None):
            raise others
        return state


def _ranks_of(group: object, origin: caller.Caller) -> "Ranks":
    from aiotensor.distributed._ranks import Ranks  # imports torch, so only in a worker

    return Ranks(group, origin)


def _is_our_own(error: Exception) -> bool:
    from aiotensor.distributed._ranks import OtherRankFailedError

    return not isinstance(error, OtherRankFailedError)


async def _agree_on_version(reading: Reading, ranks: "Ranks", thread: Workers) -> int:
    """Gives how many ranks may fetch: just one, if nothing shows that all have the same object."""
    identity = reading.identity()
    with blaming(reading.opened.url):
        if len(set(await thread.run(ranks.gather, identity))) > 1:
            raise SourceChangedError("the ranks have opened different versions of the checkpoint")
    return ranks.count if identity.is_proof else 1
