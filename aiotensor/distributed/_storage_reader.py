"""`StorageReader`: each rank reads just its parts, of any checkpoint that aiotensor reads."""

import dataclasses
import io
import os
from typing import Any

import msgspec
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType

from aiotensor.api.blocking import blocking
from aiotensor.api.client import AnyClient, BlockingClient, open_session
from aiotensor.api.options import StorageOptions
from aiotensor.core.errors import FormatError, SourceChangedError, error_context
from aiotensor.distributed._tree import PICKLED_KEY, items_of
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.load.session import ContentId, ReadSession, check_one_version
from aiotensor.pipeline.open import OpenOptions, Verify
from aiotensor.pipeline.selection import Catalog
from aiotensor.tensors import devices, ops
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.request import TensorRequest


class StorageReader(dcp.StorageReader):
    """For `torch.distributed.checkpoint.load`, on any number of ranks.

    The options are those of `aiotensor.sync.load`.

        dcp.load(state, storage_reader=aiotensor.distributed.StorageReader("s3://runs/7.aiot"))
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        root: str | None = None,
        verify: Verify = True,
        expect: str | None = None,
        key: Keys = None,
        client: BlockingClient | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._url = os.fspath(url)
        self._open_options = OpenOptions(root, verify, expect, key, None, False)
        self._client: Any = client
        self._storage_options = storage_options
        self._identity: ContentId | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(checkpoint_id or self._url)

    def read_metadata(self) -> dcp.Metadata:
        return blocking(self._describe)(client=self._client)

    async def _describe(self, *, client: AnyClient) -> dcp.Metadata:
        async with open_session(
            self._url, self._open_options, client, self._storage_options
        ) as session:
            self._identity, pickled = session.identity(), self._pickled(session)
            described: dict[str, Any] = {}
            paths = {}
            for path, node in items_of(session.catalog.tree):
                paths[name := ".".join(map(str, path))] = path
                is_tensor = isinstance(node, TensorEntry) and name not in pickled
                described[name] = _description(node) if is_tensor else dcp.BytesStorageMetadata()
            return dcp.Metadata(described, planner_data=paths)

    def _pickled(self, session: ReadSession) -> set[str]:
        listed = session.opened.manifest.metadata.get(PICKLED_KEY, "[]")
        try:
            names = msgspec.json.decode(listed, type=list[str])
        except msgspec.MsgspecError:
            with error_context(self._url):
                raise FormatError(f"the metadata entry {PICKLED_KEY!r} is damaged") from None
        prefix = f"{self._open_options.root}." if self._open_options.root else ""
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dataclasses.replace(plan, storage_data=self._identity)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        check_one_version((plan.storage_data for plan in plans), self._url)
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        filled = [
            (item, planner.resolve_tensor(item).detach())
            for item in plan.items
            if item.type != LoadItemType.BYTE_IO
        ]
        items = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        try:
            pickles = blocking(self._read)(filled, items, client=self._client)
        finally:
            for _, tensor in filled:
                ops.count_write(tensor)
        for item, pickle in zip(items, pickles, strict=True):
            planner.load_bytes(item, io.BytesIO(pickle))
        for item, tensor in filled:
            planner.commit_tensor(item, tensor)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    async def _read(
        self,
        filled: list[tuple[dcp.ReadItem, torch.Tensor]],
        items: list[dcp.ReadItem],
        *,
        client: AnyClient,
    ) -> list[bytes]:
        """Fill the tensors, and give the pickles that the planner expects for the items."""
        tensor_options, names = TensorOptions(), [item.storage_index.fqn for item in items]
        async with open_session(
            self._url, self._open_options, client, self._storage_options
        ) as session:
            if session.identity() != self._identity:
                with error_context(self._url):
                    raise SourceChangedError("the checkpoint was replaced while it was being read")
            request = await session.run_in_worker(
                _build_request, session.catalog, filled, names, tensor_options
            )
            await session.plan(request)
            await session.transfer(request, None)
            pickled, values = self._pickled(session), request.take_results()
        return [
            value.numpy().tobytes() if name in pickled else _pickle_of(value)
            for name, value in zip(names, values, strict=True)
        ]


def _build_request(
    catalog: Catalog,
    filled: list[tuple[dcp.ReadItem, torch.Tensor]],
    value_names: list[str],
    options: TensorOptions,
) -> TensorRequest:
    nodes = {".".join(map(str, path)): node for path, node in items_of(catalog.tree)}
    request, device_cache = options.new_request(), devices.DeviceCache(options.cuda_context)
    for item, tensor in filled:
        name, starts = item.storage_index.fqn, item.storage_offsets
        ranges = tuple(range(a, a + n) for a, n in zip(starts, item.lengths, strict=True))
        if tensor.shape != item.lengths or ops.why_unsupported(tensor):
            raise ValueError(f"the tensor that is to get {name!r} cannot take it")
        request.fill(name, nodes[name], ranges, tensor, device_cache.of(tensor))
    values = [nodes[name] for name in value_names]
    request.tree = tree.replace_leaves(values, TensorEntry, request.add_unconverted)
    return request


def _description(entry: TensorEntry) -> dcp.TensorStorageMetadata:
    """As one chunk: which files hold its parts is for the pipeline to know."""
    size = torch.Size(entry.shape)
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = dcp.metadata.TensorProperties(ops.torch_dtype(entry.dtype))
    return dcp.TensorStorageMetadata(properties, size, [whole])


def _pickle_of(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()
