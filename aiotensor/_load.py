"""`load`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor._catalog import Picks
from aiotensor._keys import Keys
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
from aiotensor._reading import Reading
from aiotensor._tracebacks import forgetful
from aiotensor.drivers.options import check_flags
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.wanted import Wanted

if TYPE_CHECKING:
    from aiotensor.pipeline.request import Request


@forgetful
async def load(
    url: URL,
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
    """Return the tree that was saved, or `{name: tensor}` with `flat` or an option that implies it.

    Every tensor is verified against the file's checksums, comes from one version of the file,
    owns its memory and is ready on any stream. Cancelling stops the transfer.

        state = await aiotensor.load("model.aiot", device="cuda")
    """
    check_flags(flat=flat, mmap=mmap)
    delivery = Delivery(
        device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
    )
    opening = Opening(root, verify, expect, key, format, u16_as_bfloat16, client, storage_options)
    async with opening.open(url) as reading:
        make = request_maker(reading, delivery, flat, select, slices, rename)
        return await (load_mapped if mmap else load_with)(reading, make, progress)


def request_maker(
    reading: Reading, delivery: Delivery, flat: bool, select: Select, slices: Slices, rename: Rename
) -> Callable[[], "Request"]:
    if flat or any(option is not None for option in (select, slices, rename)):
        return partial(request_for, delivery, partial(reading.catalog.pick, select, slices, rename))
    return partial(_request_for_tree, delivery, reading)


def request_for(delivery: Delivery, pick: Callable[[], Picks]) -> "Request":
    request = delivery.request()
    request.tree = {name: request.want(name, *picked) for name, picked in pick().items()}
    return request


def _request_for_tree(delivery: Delivery, reading: Reading) -> "Request":
    request = delivery.request()
    request.tree = tree.replace_leaves(
        reading.catalog.tree, TensorEntry, lambda name, one: request.want(name, one, in_tree=True)
    )
    return request


async def load_picked(reading: Reading, delivery: Delivery, pick: Callable[[], Picks]) -> Any:
    return await load_with(reading, partial(request_for, delivery, pick), delivery.progress)


async def load_with(reading: Reading, make: Callable[[], "Request"], progress: Progress) -> Any:
    request = await reading.prepare(make, keeps_all=True)
    await reading.run(request, progress)
    return await reading.in_worker(request.hand_over)


async def load_mapped(reading: Reading, make: Callable[[], "Request"], progress: Progress) -> Any:
    """What is mapped is verified by reading it: a fault in a mapping would kill the process."""
    if reading.opened.manifest.is_encrypted:
        raise ValueError("mmap=True cannot map an encrypted file")

    def map_tensors(request: "Request") -> tuple["Request", Wanted]:
        from aiotensor.pipeline import mapped

        return request, mapped.map_tensors(request, reading.opened.readers)

    request, to_check = await reading.locate(make, map_tensors)
    if reading.verifying and to_check.parts:
        await reading.run(await reading.prepare(lambda: to_check), progress)
    if request.parts:
        await reading.run(await reading.prepare(lambda: request), progress)
    return await reading.in_worker(request.hand_over)
