"""`StorageReader`: lets `torch.distributed.checkpoint` (DCP) load any checkpoint aiotensor reads.

DCP calls the reader's methods in the order in which they are defined here. The checkpoint is opened
twice, once to describe it and once to read it. The reader checks that both times, and on every
rank, it has opened the same version. The second time, only this rank's shards are opened.

If the ranks may have their own copies of a local checkpoint, the coordinator hashes its copy and
sends the result with the plans. Every other rank compares its own copy with that before it reads.
"""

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
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import StorageOptions
from aiotensor.core.errors import FormatError, SourceChangedError, error_context
from aiotensor.distributed._tree import PICKLED_KEY, flatten, item_name
from aiotensor.distributed._versions import OpenedVersion, identify_by_content, needs_hashing
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.modules import dtensor
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.session import (
    ContentId,
    ReadSession,
    check_one_version,
    is_one_version,
)
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.selection import Catalog
from aiotensor.pipeline.wanted import Wanted
from aiotensor.tensors import devices, ops
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.request import TensorRequest


@with_option_docs
class StorageReader(dcp.StorageReader):
    """A storage reader for `torch.distributed.checkpoint.load`.

    It reads any checkpoint that `aiotensor.load` reads, on any number of ranks. Each rank fetches
    only what its own shards need, and its tensors are filled in place. The reader's methods block,
    so a `client` must be an `aiotensor.sync.Client`.

    aiotensor never unpickles an object. But if the state asks for an item that `StorageWriter`
    stored as a pickle, torch's planner does unpickle it, so load such items only from checkpoints
    that you trust.

    Args:
        url: The path or URL of the checkpoint, or of the folder that holds it. A `checkpoint_id`
            passed to `dcp.load` replaces it.

    Raises:
        TypeError, ValueError: An option is invalid. The constructor does no I/O, so the errors
            below arise in `dcp.load`, which reports them in a `CheckpointException`.
        ValueError: A shard of a `DTensor` is not one slice of the whole tensor.
        NotFoundError: There is no checkpoint at `url`.
        FormatError: The checkpoint is malformed.
        IntegrityError: Stored bytes fail verification.
        WrongKeyError: The checkpoint is encrypted, and no key that was given opens it.
        SourceChangedError: The ranks opened different versions of the checkpoint, or it was
            replaced during the load.

    Example:
        import torch.distributed.checkpoint as dcp

        state = {"model": model.state_dict()}
        dcp.load(state, storage_reader=aiotensor.distributed.StorageReader("s3://runs/7.aiot"))
    """

    __module__ = "aiotensor.distributed"

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        root: str | None = None,
        verify: Verify = True,
        expect: str | None = None,
        trust: Trust = None,
        key: Keys = None,
        client: BlockingClient | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._url = os.fspath(url)
        self._open_options = OpenOptions(root, verify, expect, key, None, False, trust)
        self._client: Any = client
        self._storage_options = storage_options
        self._version: OpenedVersion | None = None
        """Identifies the version of the checkpoint that `read_metadata` described."""
        self._hashed_version: ContentId | None = None
        """The identity by content of that version, once this rank has hashed its files."""
        self._pickled_names: set[str] = set()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._url = os.fspath(checkpoint_id or self._url)

    def read_metadata(self) -> dcp.Metadata:
        """Read the index, and describe the checkpoint's items to the planner."""
        return blocking(self._read_metadata)(client=self._client)

    async def _read_metadata(self, *, client: AnyClient) -> dcp.Metadata:
        async with open_session(
            self._url, self._open_options, client, self._storage_options
        ) as session:
            self._version, self._hashed_version = OpenedVersion.of(session), None
            self._pickled_names = pickled_names = self._find_pickled_names(session)
            items: dict[str, Any] = {}
            paths = {}
            for path, node in flatten(session.catalog.tree):
                name = item_name(path)
                paths[name] = path
                is_tensor = isinstance(node, TensorEntry) and name not in pickled_names
                items[name] = _tensor_metadata(node) if is_tensor else dcp.BytesStorageMetadata()
            return dcp.Metadata(items, planner_data=paths)

    def _find_pickled_names(self, session: ReadSession) -> set[str]:
        """Return the names, relative to `root`, of the uint8 tensors that hold pickles."""
        encoded = session.opened.manifest.metadata.get(PICKLED_KEY, "[]")
        try:
            names = msgspec.json.decode(encoded, type=list[str])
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
        """Attach the version that this rank opened to its plan, for the coordinator to compare."""
        return dataclasses.replace(plan, storage_data=self._version)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Check, on the coordinator, that all ranks opened the same version."""
        versions = [plan.storage_data for plan in plans]
        if needs_hashing(versions):
            blocking(self._hash_own_copy)(client=self._client)
        else:
            check_one_version((version.identity for version in versions), self._url)
        return [dataclasses.replace(plan, storage_data=self._hashed_version) for plan in plans]

    async def _hash_own_copy(self, *, client: AnyClient) -> None:
        async with open_session(
            self._url, self._open_options, client, self._storage_options
        ) as session:
            self._check_not_replaced(session)
            self._hashed_version = await identify_by_content(session)

    def _check_not_replaced(self, session: ReadSession) -> None:
        if not self._version or not is_one_version([session.identity(), self._version.identity]):
            with error_context(self._url):
                raise SourceChangedError("the checkpoint was replaced while it was being read")

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        """Load this rank's items. Blocks, and returns a future that is already complete."""
        dtensor.check_checkpoint_chunks(getattr(planner, "state_dict", {}))
        if isinstance(coordinators_copy := plan.storage_data, ContentId):
            if not self._hashed_version:
                blocking(self._hash_own_copy)(client=self._client)
            assert self._hashed_version
            check_one_version([self._hashed_version, coordinators_copy], self._url)
        tensor_items = [
            (item, planner.resolve_tensor(item).detach())
            for item in plan.items
            if item.type != LoadItemType.BYTE_IO
        ]
        value_items = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        try:
            pickles = blocking(self._read_items)(tensor_items, value_items, client=self._client)
        finally:  # a read that failed may have written to the tensors too
            for _, tensor in tensor_items:
                ops.bump_version(tensor)
        for item, pickle in zip(value_items, pickles, strict=True):
            planner.load_bytes(item, io.BytesIO(pickle))
        for item, tensor in tensor_items:
            planner.commit_tensor(item, tensor)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    async def _read_items(
        self,
        tensor_items: list[tuple[dcp.ReadItem, torch.Tensor]],
        value_items: list[dcp.ReadItem],
        *,
        client: AnyClient,
    ) -> list[bytes]:
        """Fill the tensors, and return a pickle of each value, which is what the planner takes."""
        tensor_options = TensorOptions()
        value_names = [item.storage_index.fqn for item in value_items]
        wanted = Wanted([*(item.storage_index.fqn for item, _ in tensor_items), *value_names])
        async with open_session(
            self._url, self._open_options, client, self._storage_options, wanted
        ) as session:
            self._check_not_replaced(session)
            request = await session.run_in_worker(
                _build_request, session.catalog, tensor_items, value_names, tensor_options
            )
            await session.plan(request)
            await session.transfer(request, None)
            values = request.take_results()
        return [
            value.numpy().tobytes() if name in self._pickled_names else _pickle(value)
            for name, value in zip(value_names, values, strict=True)
        ]


def _build_request(
    catalog: Catalog,
    tensor_items: list[tuple[dcp.ReadItem, torch.Tensor]],
    value_names: list[str],
    options: TensorOptions,
) -> TensorRequest:
    """Build a request that fills the tensors, and whose result is the list of named values."""
    nodes = {item_name(path): node for path, node in flatten(catalog.tree)}
    request, device_cache = options.new_request(), devices.DeviceCache(options.cuda_context)
    for item, tensor in tensor_items:
        name = item.storage_index.fqn
        ranges = tuple(
            range(start, start + length)
            for start, length in zip(item.storage_offsets, item.lengths, strict=True)
        )
        if tensor.shape != item.lengths or ops.why_unsupported(tensor):
            raise ValueError(f"the tensor for {name!r} has the wrong shape, or cannot be filled")
        request.add_user_tensor(name, nodes[name], ranges, tensor, device_cache.device_of(tensor))
    values = [nodes[name] for name in value_names]
    request.tree = tree.replace_leaves(values, TensorEntry, request.add_unconverted)
    return request


def _tensor_metadata(entry: TensorEntry) -> dcp.TensorStorageMetadata:
    """Describe a tensor to DCP as unsharded. The pipeline finds which files hold which bytes."""
    size = torch.Size(entry.shape)
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = dcp.metadata.TensorProperties(ops.torch_dtype(entry.dtype))
    return dcp.TensorStorageMetadata(properties, size, [whole])


def _pickle(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
