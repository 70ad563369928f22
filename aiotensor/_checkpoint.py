"""`open`, and the checkpoint that it gives."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from aiotensor._catalog import ranges_for
from aiotensor._keys import Keys
from aiotensor._load import load_picked, request_for
from aiotensor._opening import Opening
from aiotensor._options import (
    URL,
    AnyClient,
    Device,
    DType,
    Framework,
    Index,
    Rename,
    Select,
    Slices,
    StorageOptions,
    Transform,
    Verify,
)
from aiotensor._reading import Reading
from aiotensor._stream import Stream
from aiotensor._tracebacks import forgetful, forgetful_context
from aiotensor.format.manifest import TensorInfo
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress


class Checkpoint:
    """One version of a checkpoint, from `open`. Its calls may run concurrently."""

    def __init__(self, reading: Reading, tensors: dict[str, TensorInfo]) -> None:
        self._reading = reading
        self._manifest = reading.opened.manifest
        self._tensors = MappingProxyType(tensors)

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The dtype, shape and size of every tensor, by flat name."""
        return self._tensors

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._manifest.metadata)

    @property
    def format(self) -> str:
        return self._manifest.format

    @property
    def digest(self) -> str | None:
        """`"blake3:<hex>"` of a native file's index, checksums included; None for others."""
        return self._manifest.digest

    @forgetful
    async def get(
        self,
        name: str,
        *,
        index: Index = None,
        device: Device = "cpu",
        transform: Transform = None,
        dtype: DType = None,
        framework: Framework = "torch",
        progress: Progress = None,
    ) -> Any:
        """Fetch one tensor by its exact name, or only the chunks that `index` needs of it."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        delivery = Delivery(
            device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
        )
        entry = self._reading.catalog.entry(name)
        picks = {name: (entry, ranges_for(name, entry.shape, index))}
        return (await load_picked(self._reading, delivery, lambda: picks))[name]

    def stream(
        self,
        *,
        select: Select = None,
        slices: Slices = None,
        rename: Rename = None,
        device: Device = "cpu",
        transform: Transform = None,
        dtype: DType = None,
        framework: Framework = "torch",
        progress: Progress = None,
    ) -> Stream:
        """Yield `(name, tensor)` in file order, each verified and the caller's to keep.

        At most half the client's budget is read ahead, or one tensor if that is larger. Closing
        the stream, or the checkpoint, stops the transfer.
        """
        delivery = Delivery(
            device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
        )
        reading = self._reading
        make = partial(request_for, delivery, partial(reading.catalog.pick, select, slices, rename))
        return Stream(reading, make, progress, reading.resources.budget.limit // 2)


@forgetful_context
async def open(
    url: URL,
    *,
    root: str | None = None,
    verify: Verify = True,
    expect: str | None = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> AsyncIterator[Checkpoint]:
    """Read a checkpoint's index, and no tensor until asked. Does not import torch.

    async with aiotensor.open("model.aiot") as checkpoint:
        print(checkpoint.tensors["embed.weight"].shape)
        embedding = await checkpoint.get("embed.weight")
    """
    opening = Opening(root, verify, expect, key, format, u16_as_bfloat16, client, storage_options)
    async with opening.open(url) as reading:
        infos = await reading.in_worker(
            lambda: {name: TensorInfo.of(e) for name, e in reading.catalog.entries.items()}
        )
        yield Checkpoint(reading, infos)
