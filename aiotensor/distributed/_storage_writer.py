"""`StorageWriter`: a native file from each rank, and a native index that commits them."""

import dataclasses
import io
import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from aiotensor.api.blocking import blocking
from aiotensor.api.client import locate
from aiotensor.api.options import Checksum, StorageOptions
from aiotensor.api.save import save
from aiotensor.core import urls
from aiotensor.distributed._tree import PICKLED_KEY, is_item, tree_of
from aiotensor.drivers.file.driver import path_of
from aiotensor.format import registry
from aiotensor.format.encoding import WriteSettings, generated_name
from aiotensor.format.manifest import TensorEntry, tensor_nbytes
from aiotensor.format.native.layout import ShardRecord, TileRecord
from aiotensor.format.native.sharded import fills
from aiotensor.format.native.writer import NativeEncoder
from aiotensor.pipeline.keys import Keys, generate_key
from aiotensor.pipeline.save.commit import publish_index
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.tensors import ops
from aiotensor.tensors.options import CudaContext
from aiotensor.tensors.source import StateSource


class _Piece(NamedTuple):
    """Where a rank has put an item, or a part of one."""

    shard: ShardRecord
    name: str
    corner: tuple[int, ...]
    shape: tuple[int, ...]


class _Value(NamedTuple):
    """An item that is plain enough for the index."""

    value: Any


class StorageWriter(dcp.StorageWriter):
    """For `torch.distributed.checkpoint.save` and `async_save`, on any store.

    `url` is that of the index, or a folder for it. The options are those of `aiotensor.save`.

        dcp.save(state, storage_writer=aiotensor.distributed.StorageWriter("s3://runs/7.aiot"))
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
        key: Keys = None,
        checksum: Checksum = "xxh3",
        prune: bool = False,
        overwrite: bool = True,
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        self._url = os.fspath(url)
        self._save_options = SaveOptions(
            metadata, "aiot", key, checksum, None, prune, overwrite, durable, None
        )
        self._options = storage_options

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(checkpoint_id or self._url)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("one write commits all ranks' files, which needs use_collectives=True")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        if registry.for_writing(urls.path_of(self._url), None) is not registry.NATIVE:
            raise ValueError("a distributed checkpoint is .aiot; convert it to another format")
        if path := self._local_path():  # as torch's own writer does
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return [
            dataclasses.replace(plan, storage_data=f"{number:05}-of-{len(plans):05}.aiot")
            for number, plan in enumerate(plans, 1)
        ]

    def write_data(
        self, plan: dcp.SavePlan, planner: dcp.SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        results, stored = [], {}
        for item in plan.items:
            data: Any = planner.resolve_data(item)
            if item.type == WriteItemType.BYTE_IO:
                data = _from_pickle(data)
            if isinstance(data, _Value):
                results.append(WriteResult(item.index, 0, data))
            elif data.numel():
                corner = tuple(item.tensor_data.chunk.offsets) if item.tensor_data else (0,)
                stored[f"{item.index.fqn}@{','.join(map(str, corner))}"] = item.index, corner, data
        if stored:
            state = {name: data for name, (_, _, data) in stored.items()}
            shard = blocking(self._write_shard)(state, plan.storage_data)
            results += [
                WriteResult(index, data.nbytes, _Piece(shard, name, corner, tuple(data.shape)))
                for name, (index, corner, data) in stored.items()
            ]
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def _local_path(self) -> str | None:
        return path_of(self._url) if urls.scheme_of(self._url) in (None, "file") else None

    def _index_url(self) -> str:
        url = self._url
        if (path := self._local_path()) and os.path.isdir(path):
            url = os.path.join(url, "")
        return urls.appended(url, "model.aiot") if urls.path_of(url).endswith("/") else url

    async def _write_shard(self, state: dict[str, torch.Tensor], ending: str) -> ShardRecord:
        url, save_options = self._index_url(), self._save_options
        # The token is made here, as a planner may reuse its plans.
        named = WriteSettings(urls.name_of(url), {}, token=secrets.token_hex(6))
        name, key = (
            generated_name(named, ".aiot", ending),
            generate_key() if save_options.keys else None,
        )
        async with locate(url, None, self._options) as location:
            url = location.store.sibling(url, name)
        options: dict[str, Any] = {
            "checksum": save_options.checksum,
            "durable": save_options.durable,
        }
        receipt = await save(state, url, key=key, storage_options=self._options, **options)
        return ShardRecord(name, str(receipt.digest), key)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        blocking(self._commit)(metadata, [result for own in results for result in own])

    async def _commit(self, metadata: dcp.Metadata, results: list[WriteResult]) -> None:
        index = _Index(results)
        paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
        order = [name for name in paths if name in metadata.state_dict_metadata]
        items = {
            tuple(paths.get(name, (name,))): index.item(name, metadata.state_dict_metadata[name])
            for name in dict.fromkeys([*order, *metadata.state_dict_metadata])
        }
        async with locate(self._index_url(), None, self._options) as location:
            settings = await self._save_options.settings_for(location)
            if index.pickled:
                marked = {**settings.metadata, PICKLED_KEY: json.dumps(index.pickled)}
                settings = dataclasses.replace(settings, metadata=marked)
            encoder = NativeEncoder.of(tree_of(items), settings, index.shards, index.tiles)
            names = [shard.name for shard in index.shards]
            await publish_index(
                location, self._save_options, StateSource({}, CudaContext()), encoder, names
            )


class _Index:
    def __init__(self, results: list[WriteResult]) -> None:
        self._stored: dict[str, list[Any]] = {}
        for result in results:
            self._stored.setdefault(result.index.fqn, []).append(result.storage_data)
        pieces = [one.storage_data for one in results if isinstance(one.storage_data, _Piece)]
        self.shards = list({piece.shard.name: piece.shard for piece in pieces}.values())
        self._numbers = {shard.name: number for number, shard in enumerate(self.shards)}
        self.tiles: dict[TensorEntry, list[TileRecord]] = {}
        self.pickled: list[str] = []

    def item(self, name: str, described: Any) -> Any:
        pieces = self._stored.get(name, [])
        if isinstance(described, dcp.TensorStorageMetadata):
            dtype, shape = ops.dtype_name(described.properties.dtype), tuple(described.size)
        elif isinstance(pieces[0], _Value):
            return pieces[0].value
        else:
            dtype, shape, pieces = "uint8", pieces[0].shape, pieces[:1]
            self.pickled.append(name)
        entry = TensorEntry(dtype, shape, tensor_nbytes(dtype, shape))
        if entry.nbytes and not fills(shape, [(piece.corner, piece.shape) for piece in pieces]):
            raise ValueError(f"the ranks' parts of {name!r} overlap or leave a gap")
        self.tiles[entry] = [
            TileRecord(self._numbers[p.shard.name], p.name, p.corner) for p in pieces
        ]
        return entry


def _from_pickle(pickled: io.BytesIO) -> _Value | torch.Tensor:
    """The planner has pickled the value. A plain one is stored as itself."""
    with suppress(Exception):
        value = torch.load(io.BytesIO(pickled.getvalue()), weights_only=True)
        if _is_plain(value) and is_item(value):
            return _Value(StateSource(value, CudaContext()).tree)
    return torch.frombuffer(bytearray(pickled.getvalue()), dtype=torch.uint8)


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return type(value) in (type(None), bool, int, float, str, bytes)
