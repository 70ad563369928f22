"""`open`, and the checkpoint that it gives."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from types import MappingProxyType
from typing import Any

from aiotensor._options import URL, AnyClient, Device, DType, Select, StorageOptions, Verify
from aiotensor._reading import Delivery, Reading, open_reading
from aiotensor._tracebacks import forget_locals, forgetful
from aiotensor.format.manifest import TensorInfo
from aiotensor.pipeline.progress import Progress


class Checkpoint:
    """One version of a checkpoint, from `open`. Its calls may run concurrently."""

    def __init__(self, reading: Reading, tensors: dict[str, TensorInfo]) -> None:
        self._reading = reading
        self._tensors = MappingProxyType(tensors)

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The dtype, shape and size of every tensor, by flat name."""
        return self._tensors

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._reading.manifest.metadata)

    @property
    def format(self) -> str:
        return self._reading.manifest.format

    @property
    def digest(self) -> str | None:
        """`"blake3:<hex>"` of a native file's index, checksums included; None for others."""
        return self._reading.manifest.digest

    @forgetful
    async def get(
        self, name: str, *, device: Device = "cpu", dtype: DType = None, progress: Progress = None
    ) -> Any:
        """Fetch one tensor, by its exact name."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        delivery = Delivery.of(device=device, dtype=dtype, progress=progress)
        catalog = self._reading.catalog
        loaded = await self._reading.load(
            lambda: {name: catalog.entry(name)}, delivery, as_tree=False
        )
        return loaded[name]

    def stream(
        self,
        *,
        select: Select = None,
        device: Device = "cpu",
        dtype: DType = None,
        progress: Progress = None,
    ) -> AsyncGenerator[tuple[str, Any]]:
        """Yield `(name, tensor)` in file order, each verified and the caller's to keep.

        At most half the client's budget is read ahead, or one tensor if that is larger. Closing
        the stream, or the checkpoint, stops the transfer.
        """
        delivery = Delivery.of(device=device, dtype=dtype, progress=progress)
        catalog = self._reading.catalog
        return _forgetting(self._reading.stream(lambda: catalog.select(select), delivery))


async def _forgetting(stream: AsyncGenerator[tuple[str, Any]]) -> AsyncGenerator[tuple[str, Any]]:
    callers_own = sys.exception()
    try:
        async with aclosing(stream):
            async for item in stream:
                yield item
                del item
    except BaseException as error:
        forget_locals(error, up_to=callers_own)
        raise


@asynccontextmanager
async def open(
    url: URL,
    *,
    root: str | None = None,
    verify: Verify = True,
    format: str | None = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> AsyncIterator[Checkpoint]:
    """Read a checkpoint's index, and no tensor until asked. Does not import torch.

    async with aiotensor.open("model.aiot") as checkpoint:
        print(checkpoint.tensors["embed.weight"].shape)
        embedding = await checkpoint.get("embed.weight")
    """
    async with open_reading(
        url, root=root, verify=verify, format=format, client=client, storage_options=storage_options
    ) as reading:
        infos = await reading.in_worker(
            lambda: {name: TensorInfo.of(e) for name, e in reading.catalog.entries.items()}
        )
        yield Checkpoint(reading, infos)
