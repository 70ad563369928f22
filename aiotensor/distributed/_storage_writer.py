"""`StorageWriter`: lets `torch.distributed.checkpoint` (DCP) save a sharded `.aiot` checkpoint.

Each rank saves its tensors in a shard: an ordinary `.aiot` file with a unique name. DCP sends every
rank's write results to the coordinator, which then writes an index that lists the shards and says
where each tile of each tensor is. Writing the index is the commit.
"""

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
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import Checksum, StorageOptions
from aiotensor.api.save import save
from aiotensor.core import urls
from aiotensor.distributed._tree import PICKLED_KEY, is_item, unflatten
from aiotensor.drivers.file.driver import local_path
from aiotensor.format import registry
from aiotensor.format.checksums import BLAKE3
from aiotensor.format.encoding import WriteSettings, generated_name
from aiotensor.format.manifest import TensorEntry, tensor_nbytes
from aiotensor.format.native.layout import ShardRecord, TileRecord
from aiotensor.format.native.sharded import fills
from aiotensor.format.native.writer import NativeEncoder
from aiotensor.modules import dtensor
from aiotensor.pipeline.keys import Keys, Sign, generate_key
from aiotensor.pipeline.save.commit import announce_shard, publish_index
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.tensors import ops
from aiotensor.tensors.options import CudaContext
from aiotensor.tensors.source import StateSource


class _StoredTile(NamedTuple):
    """Tells the coordinator where a rank has stored a tensor, or a rectangular slice of one."""

    shard: ShardRecord
    name: str
    """The name of the slice within the shard."""
    corner: tuple[int, ...]
    """The index of the slice's first element in the whole tensor."""
    shape: tuple[int, ...]
    checksum: str
    """The name of the shard's checksum algorithm."""


class _InlineValue(NamedTuple):
    """Carries a value to the coordinator, which stores it in the index, not as a pickle."""

    value: Any


@with_option_docs
class StorageWriter(dcp.StorageWriter):
    """A storage writer for `torch.distributed.checkpoint.save` and `async_save`, on any store.

    Each rank writes one `.aiot` file beside `url`, and the coordinator then commits the save by
    writing an index at `url`. A save that loses a rank leaves the previous checkpoint intact. Read
    the result with `StorageReader` on any number of ranks, or whole with `aiotensor.load`.

    None, bools, ints, floats, strings and bytes, and lists and tuples of them, are stored in the
    index. Any other object is stored as torch's planner pickled it, in a uint8 tensor. With a
    `key`, each rank sends the key of its own file to the coordinator over the process group. Only
    the coordinator needs `sign`, if the other ranks pass `checksum="blake3"`.

    Args:
        url: The path or URL of the index. If it ends in "/" or is an existing local folder, the
            index is `model.aiot` in that folder. Missing local folders are created. A
            `checkpoint_id` passed to `dcp.save` replaces it.

    Raises:
        TypeError, ValueError: An option is invalid. The constructor does no I/O, so the errors
            below arise in `dcp.save`, which reports them in a `CheckpointException`.
        ValueError: `url` has the suffix of another format, `use_collectives` is False, a shard
            is not one slice of its tensor, or the ranks' slices overlap or leave a gap.
        AlreadyExistsError: The index exists, and `overwrite` is False.
        SourceChangedError: A tensor was changed while it was being saved.

    Example:
        import torch.distributed.checkpoint as dcp

        state = {"model": model.state_dict(), "step": 7}
        dcp.save(state, storage_writer=aiotensor.distributed.StorageWriter("s3://runs/7.aiot"))
    """

    __module__ = "aiotensor.distributed"

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
        key: Keys = None,
        checksum: Checksum = "xxh3",
        compress: bool = False,
        sign: Sign = None,
        prune: bool = False,
        overwrite: bool = True,
        durable: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        self._url = os.fspath(url)
        self._save_options = SaveOptions(
            metadata,
            "aiot",
            key,
            checksum,
            None,
            prune,
            overwrite,
            durable,
            None,
            None,
            compress,
            sign,
        )
        self._storage_options = storage_options

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(checkpoint_id or self._url)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("one write commits all ranks' files, which needs use_collectives=True")

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        """Check the format of the URL, and create a missing local folder as torch's writer does."""
        if registry.for_writing(urls.path_of(self._url), None) is not registry.NATIVE:
            raise ValueError("a distributed checkpoint is .aiot; convert it to another format")
        if path := self._local_path():
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        """Assign each rank the suffix of its shard's name. Runs on the coordinator."""
        return [
            dataclasses.replace(plan, storage_data=f"{number:05}-of-{len(plans):05}.aiot")
            for number, plan in enumerate(plans, 1)
        ]

    def write_data(
        self, plan: dcp.SavePlan, planner: dcp.SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        """Write this rank's shard, if it has any data. Blocks, and returns a completed future."""
        dtensor.check_checkpoint_chunks(getattr(planner, "state_dict", {}))
        results, tiles = [], {}
        for item in plan.items:
            data: Any = planner.resolve_data(item)
            if item.type == WriteItemType.BYTE_IO:
                data = _inline_value_or_bytes(data)
            if isinstance(data, _InlineValue):
                results.append(WriteResult(item.index, 0, data))
            elif data.numel():
                corner = tuple(item.tensor_data.chunk.offsets) if item.tensor_data else (0,)
                name = f"{item.index.fqn}@{','.join(map(str, corner))}"
                tiles[name] = item.index, corner, data
        if tiles:
            state = {name: data for name, (_, _, data) in tiles.items()}
            shard = blocking(self._write_shard)(state, plan.storage_data)
            for name, (index, corner, data) in tiles.items():
                tile = _StoredTile(
                    shard, name, corner, tuple(data.shape), self._save_options.checksum
                )
                results.append(WriteResult(index, data.nbytes, tile))
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def _local_path(self) -> str | None:
        return local_path(self._url) if urls.scheme_of(self._url) in (None, "file") else None

    def _index_url(self) -> str:
        url = self._url
        if (path := self._local_path()) and os.path.isdir(path):
            url = os.path.join(url, "")  # adds a trailing slash
        return urls.with_name_suffix(url, "model.aiot") if urls.path_of(url).endswith("/") else url

    async def _write_shard(self, state: dict[str, torch.Tensor], suffix: str) -> ShardRecord:
        index_url, save_options = self._index_url(), self._save_options
        # The random token keeps a save from overwriting the shards of the previous one. It cannot
        # be part of the plan, because a planner may reuse its plans for later saves.
        settings = WriteSettings(urls.name_of(index_url), {}, token=secrets.token_hex(6))
        name = generated_name(settings, ".aiot", suffix)
        # Each shard has a key of its own, which is stored in the encrypted index.
        shard_key = generate_key() if save_options.keys else None
        async with locate(index_url, None, self._storage_options) as location:
            shard_url = location.store.sibling(index_url, name)
            await announce_shard(location, name)
        options: dict[str, Any] = {
            "checksum": save_options.checksum,
            "compress": save_options.compress,
            "durable": save_options.durable,
            "storage_options": self._storage_options,
        }
        receipt = await save(state, shard_url, key=shard_key, **options)
        return ShardRecord(name, str(receipt.digest), shard_key)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """Commit the save by writing the index. Runs on the coordinator, after every rank wrote."""
        all_results = [result for rank_results in results for result in rank_results]
        blocking(self._write_index)(metadata, all_results)

    async def _write_index(self, metadata: dcp.Metadata, results: list[WriteResult]) -> None:
        index = _IndexBuilder(results)
        # A signature would not cover the data of a shard with weak checksums.
        if self._save_options.sign is not None and index.checksums - {BLAKE3.name}:
            raise ValueError("a signed save needs sign or checksum='blake3' on every rank")
        item_metadata = metadata.state_dict_metadata
        paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
        # The planner's paths are in the order of the state dict. Items without a path go last.
        names_with_paths = [name for name in paths if name in item_metadata]
        items = {
            tuple(paths.get(name, (name,))): index.add_item(name, item_metadata[name])
            for name in dict.fromkeys([*names_with_paths, *item_metadata])
        }
        async with locate(self._index_url(), None, self._storage_options) as location:
            settings = await self._save_options.settings_for(location)
            if index.pickled_names:
                file_metadata = {**settings.metadata, PICKLED_KEY: json.dumps(index.pickled_names)}
                settings = dataclasses.replace(settings, metadata=file_metadata)
            encoder = NativeEncoder.of(unflatten(items), settings, index.shards, index.tiles)
            shard_names = [shard.name for shard in index.shards]
            no_tensors = StateSource({}, CudaContext())  # all tensor data is in the shards
            await publish_index(location, self._save_options, no_tensors, encoder, shard_names)


class _IndexBuilder:
    """Collects the shards, tiles and pickled names of an index from the ranks' write results."""

    def __init__(self, results: list[WriteResult]) -> None:
        self._stored: dict[str, list[Any]] = {}
        """For each item, the `_StoredTile` or `_InlineValue` of every rank that wrote it."""
        shards_by_name: dict[str, ShardRecord] = {}
        self.checksums: set[str] = set()
        """The checksum algorithms that the shards use."""
        for result in results:
            stored = result.storage_data
            self._stored.setdefault(result.index.fqn, []).append(stored)
            if isinstance(stored, _StoredTile):
                shards_by_name[stored.shard.name] = stored.shard
                self.checksums.add(stored.checksum)
        self.shards = list(shards_by_name.values())
        self._shard_numbers = {name: number for number, name in enumerate(shards_by_name)}
        self.tiles: dict[TensorEntry, list[TileRecord]] = {}
        self.pickled_names: list[str] = []

    def add_item(self, name: str, metadata: Any) -> Any:
        """Record the tiles of an item, and return its node for the tree: an entry or a value."""
        stored = self._stored.get(name, [])
        if isinstance(metadata, dcp.TensorStorageMetadata):
            dtype, shape = ops.dtype_name(metadata.properties.dtype), tuple(metadata.size)
        elif isinstance(stored[0], _InlineValue):
            return stored[0].value
        else:  # a pickle, of which one rank's copy is enough
            stored = stored[:1]
            dtype, shape = "uint8", stored[0].shape
            self.pickled_names.append(name)
        entry = TensorEntry(dtype, shape, tensor_nbytes(dtype, shape))
        if entry.nbytes and not fills(shape, [(tile.corner, tile.shape) for tile in stored]):
            raise ValueError(f"the ranks' parts of {name!r} overlap or leave a gap")
        self.tiles[entry] = [
            TileRecord(self._shard_numbers[tile.shard.name], tile.name, tile.corner)
            for tile in stored
        ]
        return entry


def _inline_value_or_bytes(pickled: io.BytesIO) -> _InlineValue | torch.Tensor:
    """Undo the planner's pickling if the index can hold the value. Otherwise return the bytes."""
    with suppress(Exception):
        value = torch.load(io.BytesIO(pickled.getvalue()), weights_only=True)
        if _has_only_primitives(value) and is_item(value):
            return _InlineValue(StateSource(value, CudaContext()).tree)
    return torch.frombuffer(bytearray(pickled.getvalue()), dtype=torch.uint8)


def _has_only_primitives(value: object) -> bool:
    """Types must match exactly, because a subclass would be loaded as its base class."""
    if type(value) in (list, tuple):
        return all(map(_has_only_primitives, value))  # type: ignore[call-overload]
    return type(value) in (type(None), bool, int, float, str, bytes)
