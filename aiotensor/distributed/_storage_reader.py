"""`StorageReader`: each rank reads just its parts, of any checkpoint that aiotensor reads."""

import dataclasses
import io
import os
from typing import Any

import msgspec
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType

from aiotensor._blocking import Client, blocking
from aiotensor._errors import FormatError, SourceChangedError, blaming
from aiotensor._keys import Keys
from aiotensor._opening import Opening
from aiotensor._options import AnyClient, StorageOptions, Verify
from aiotensor._reading import Identity, Reading, check_one_version
from aiotensor.distributed._tree import PICKLED_KEY, items_of
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline import places, tensors
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.request import Request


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
        client: Client | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._url = os.fspath(url)
        self._opening = Opening(root, verify, expect, key, None, False, None, storage_options)
        self._client: Any = client
        self._identity: Identity | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(checkpoint_id or self._url)

    def read_metadata(self) -> dcp.Metadata:
        return blocking(self._describe)(client=self._client)

    async def _describe(self, *, client: AnyClient) -> dcp.Metadata:
        async with dataclasses.replace(self._opening, client=client).open(self._url) as reading:
            self._identity, pickled = reading.identity(), self._pickled(reading)
            described: dict[str, Any] = {}
            paths = {}
            for path, node in items_of(reading.catalog.tree):
                paths[name := ".".join(map(str, path))] = path
                is_tensor = isinstance(node, TensorEntry) and name not in pickled
                described[name] = _description(node) if is_tensor else dcp.BytesStorageMetadata()
            return dcp.Metadata(described, planner_data=paths)

    def _pickled(self, reading: Reading) -> set[str]:
        listed = reading.opened.manifest.metadata.get(PICKLED_KEY, "[]")
        try:
            names = msgspec.json.decode(listed, type=list[str])
        except msgspec.MsgspecError:
            with blaming(self._url):
                raise FormatError(f"the metadata entry {PICKLED_KEY!r} is damaged") from None
        prefix = f"{self._opening.root}." if self._opening.root else ""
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
                tensors.count_write(tensor)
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
        delivery, names = Delivery(), [item.storage_index.fqn for item in items]
        async with dataclasses.replace(self._opening, client=client).open(self._url) as reading:
            if reading.identity() != self._identity:
                with blaming(self._url):
                    raise SourceChangedError("the checkpoint was replaced while it was being read")
            nodes = {
                ".".join(map(str, path)): node for path, node in items_of(reading.catalog.tree)
            }

            def want() -> Request:
                request, where = delivery.request(), places.Places(delivery.caller)
                for item, tensor in filled:
                    name, starts = item.storage_index.fqn, item.storage_offsets
                    ranges = tuple(
                        range(a, a + n) for a, n in zip(starts, item.lengths, strict=True)
                    )
                    if tensor.shape != item.lengths or tensors.why_not_plain(tensor):
                        raise ValueError(f"the tensor that is to get {name!r} cannot take it")
                    request.fill(name, nodes[name], ranges, tensor, where.of(tensor))
                values = [nodes[name] for name in names]
                request.tree = tree.replace_leaves(values, TensorEntry, request.want_as_it_is)
                return request

            request = await reading.prepare(want)
            await reading.run(request, None)
            pickled, values = self._pickled(reading), request.hand_over()
        return [
            value.numpy().tobytes() if name in pickled else _pickle_of(value)
            for name, value in zip(names, values, strict=True)
        ]


def _description(entry: TensorEntry) -> dcp.TensorStorageMetadata:
    """As one chunk: which files hold its parts is for the pipeline to know."""
    size = torch.Size(entry.shape)
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = dcp.metadata.TensorProperties(tensors.torch_dtype(entry.dtype))
    return dcp.TensorStorageMetadata(properties, size, [whole])


def _pickle_of(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()
