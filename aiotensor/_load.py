"""`load`."""

from typing import Any

from aiotensor._options import (
    URL,
    AnyClient,
    Device,
    DType,
    Select,
    StorageOptions,
    Verify,
)
from aiotensor._reading import Delivery, open_reading
from aiotensor._tracebacks import forgetful
from aiotensor.drivers.options import check_flags
from aiotensor.pipeline.progress import Progress


@forgetful
async def load(
    url: URL,
    *,
    device: Device = "cpu",
    dtype: DType = None,
    root: str | None = None,
    select: Select = None,
    flat: bool = False,
    verify: Verify = True,
    format: str | None = None,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Return the tree that was saved, or `{name: tensor}` with `flat` or `select`.

    Every tensor is verified against the file's checksums, comes from one version of the file,
    owns its memory and is ready on any stream. Cancelling stops the transfer.

        state = await aiotensor.load("model.aiot", device="cuda")
    """
    check_flags(flat=flat)
    delivery = Delivery.of(device=device, dtype=dtype, progress=progress)
    async with open_reading(
        url, root=root, verify=verify, format=format, client=client, storage_options=storage_options
    ) as reading:
        catalog = reading.catalog
        if flat or select is not None:
            return await reading.load(lambda: catalog.select(select), delivery, as_tree=False)
        return await reading.load(lambda: catalog.tree, delivery, as_tree=True)
