"""`open`, and the checkpoint that it gives."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.load import build_request
from aiotensor.api.options import URL, DeviceLike, DType, Framework, StorageOptions, Transform
from aiotensor.api.stream import Stream
from aiotensor.core.tracebacks import clears_frames, clears_frames_context
from aiotensor.format.manifest import TensorEntry, TensorInfo
from aiotensor.format.view import Ranges
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import (
    Index,
    Rename,
    Select,
    Selection,
    Slices,
    ranges_for,
)
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest


class Checkpoint:
    """One version of a checkpoint, from `open`. Its calls may run concurrently."""

    def __init__(self, session: ReadSession, tensors: dict[str, TensorInfo]) -> None:
        self._session = session
        self._manifest = session.opened.manifest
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

    @clears_frames
    async def get(
        self,
        name: str,
        *,
        index: Index = None,
        device: DeviceLike = "cpu",
        transform: Transform = None,
        dtype: DType = None,
        framework: Framework = "torch",
        progress: Progress = None,
    ) -> Any:
        """Fetch one tensor by its exact name, or only the chunks that `index` needs of it."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        tensor_options = TensorOptions(
            device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
        )
        entry = self._session.catalog.entry(name)
        ranges = ranges_for(name, entry.shape, index)
        session = self._session
        request = await session.run_in_worker(_request_one, tensor_options, name, entry, ranges)
        await session.plan(request, preallocate=True)
        await session.transfer(request, progress)
        return (await session.run_in_worker(request.take_results))[name]

    def stream(
        self,
        *,
        select: Select = None,
        slices: Slices = None,
        rename: Rename = None,
        device: DeviceLike = "cpu",
        transform: Transform = None,
        dtype: DType = None,
        framework: Framework = "torch",
        progress: Progress = None,
    ) -> Stream:
        """Yield `(name, tensor)` in file order, each verified and the caller's to keep.

        At most half the client's budget is read ahead, or one tensor if that is larger. Closing
        the stream, or the checkpoint, stops the transfer.
        """
        tensor_options = TensorOptions(
            device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
        )
        session = self._session
        selection = Selection(select, slices, rename, flat=True)
        build = partial(build_request, session.catalog, selection, tensor_options)
        return Stream(session, build, progress, session.resources.budget.limit // 2)


def _request_one(
    options: TensorOptions, name: str, entry: TensorEntry, ranges: Ranges | None
) -> "TensorRequest":
    request = options.new_request()
    request.tree = {name: request.add_tensor(name, entry, ranges)}
    return request


@clears_frames_context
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
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16)
    async with open_session(url, open_options, client, storage_options) as session:
        infos = await session.run_in_worker(
            lambda: {name: TensorInfo.of(e) for name, e in session.catalog.entries.items()}
        )
        yield Checkpoint(session, infos)
