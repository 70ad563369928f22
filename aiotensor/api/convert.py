"""`convert`."""

import asyncio
import ctypes
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, Client, locate, open_session
from aiotensor.api.options import URL, Checksum, DType, StorageOptions
from aiotensor.api.stream import Stream
from aiotensor.core.checks import check_flags
from aiotensor.core.memory import address_of
from aiotensor.core.tracebacks import clears_frames
from aiotensor.format import dtypes, tree
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import Notes, TensorEntry, Tree
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.keys import Keys, checked_keys
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.save.blocks import BLOCK_NBYTES, BlockPart
from aiotensor.pipeline.save.commit import Receipt, publish
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.pipeline.selection import Rename, Select, renamed
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.casting import DtypeRule
    from aiotensor.tensors.request import TensorRequest


class _Default(Enum):
    NOT_GIVEN = "not given"


@clears_frames
async def convert(
    source: URL,
    destination: URL,
    *,
    root: str | None = None,
    flat: bool = False,
    select: Select = None,
    rename: Rename = None,
    dtype: DType = None,
    verify: Verify = True,
    expect: str | None = None,
    key: Keys = None,
    new_key: Keys | _Default = _Default.NOT_GIVEN,
    u16_as_bfloat16: bool = False,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    checksum: Checksum = "xxh3",
    max_shard_bytes: int | None = None,
    prune: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    progress: Progress = None,
    client: AnyClient = None,
    source_options: StorageOptions = None,
    destination_options: StorageOptions = None,
) -> Receipt:
    """Copy a checkpoint to any store and writable format, within the budget and one tensor.

    `key` opens the source, and `new_key` encrypts the destination; with `key` it must be given,
    as None to decrypt. `format` is the destination's. What that cannot hold is an error.

        await aiotensor.convert("pytorch_model.bin", "model.aiot", dtype="bfloat16")
    """
    check_flags(flat=flat)
    if new_key is _Default.NOT_GIVEN:
        if key is not None:
            raise TypeError(
                "with key, say what encrypts the copy: new_key=..., or None for nothing"
            )
        new_key = None
    new_keys = list(checked_keys(new_key, "new_key")) or None
    save_options = SaveOptions(
        metadata, format, new_keys, checksum, max_shard_bytes, prune, overwrite, durable, progress
    )
    save_options.keys_for_pruning += checked_keys(key)
    async with AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(Client())
        location = await stack.enter_async_context(locate(destination, client, destination_options))
        save_options.format_for(location)
        open_options = OpenOptions(root, verify, expect, key, None, u16_as_bfloat16)
        session = await stack.enter_async_context(
            open_session(source, open_options, client, source_options)
        )
        if (
            session.opened.manifest.format == "onnx"
            and session.opened.url == location.url
            and not flat
        ):
            raise ValueError("this would replace a model by its bare weights; flat=True allows it")
        if metadata is None:
            save_options.metadata = session.opened.manifest.metadata
        relay = _Relay(session, keeps_ids=metadata is None)
        await session.run_in_worker(relay.choose, flat, select, rename, dtype)
        return await publish(location, save_options, relay)


class _Relay:
    """Supplies a save from a stream, holding each tensor only until it has been copied out."""

    allocator: Allocator = staticmethod(allocate_pageable)

    def __init__(self, session: ReadSession, *, keeps_ids: bool) -> None:
        self.tree: Tree = None
        self._session = session
        self._keeps_ids = keeps_ids
        self._tensor_options = TensorOptions()
        self._read_ahead_nbytes = session.resources.budget.limit // 4
        self._outputs: dict[tuple[TensorEntry, str], TensorEntry] = {}
        self._origins: dict[TensorEntry, tuple[str, TensorEntry]] = {}
        self._stream: Stream
        self._held: dict[int, Any] = {}
        self._copied: dict[int, int] = {}
        self._count = 0
        self._dropped = asyncio.Event()

    def choose(self, flat: bool, select: Select, rename: Rename, dtype: DType) -> None:
        from aiotensor.tensors.casting import DtypeRule  # imports torch, so only in a worker

        catalog = self._session.catalog
        is_flat = flat or select is not None or rename is not None
        chosen = renamed(catalog.select(select), rename) if is_flat else catalog.tree
        for name, leaf in tree.leaves(chosen):
            if not isinstance(leaf, TensorEntry | None | bool | int | float | str | bytes):
                raise TypeError(
                    f"{name!r} is {leaf!r}, which cannot be stored; flat=True leaves it out"
                )
        omitted = self._session.opened.manifest.omitted
        if omitted and (not (flat or select is not None) or not catalog.entries):
            advice = "; flat=True leaves that out" if catalog.entries else ""
            raise TypeError(f"{', '.join(omitted[:5])} cannot be converted{advice}")
        self.tree = tree.replace_leaves(
            chosen, TensorEntry, partial(self._output, DtypeRule(dtype))
        )

    def _output(self, dtype_rule: "DtypeRule", name: str, entry: TensorEntry) -> TensorEntry:
        dtype = dtype_rule.dtype_for(name, entry) if entry.kind == "tensor" else entry.dtype
        if (entry, dtype) not in self._outputs:
            nbytes = entry.nbytes // dtypes.ITEMSIZE[entry.dtype] * dtypes.ITEMSIZE[dtype]
            notes = entry.notes
            if notes and not self._keeps_ids:
                notes = Notes(notes.raw_dtype, notes.raw_shape) if notes.raw_dtype else None
            output = TensorEntry(
                dtype, entry.shape, nbytes, kind=entry.kind, is_meta=entry.is_meta, notes=notes
            )
            self._outputs[entry, dtype], self._origins[output] = output, (name, entry)
        return self._outputs[entry, dtype]

    def _request(self, placements: Sequence[Placement]) -> "TensorRequest":
        request = self._tensor_options.new_request()
        for _, output in placements:
            request.add_tensor(*self._origins[output], dtype=output.dtype, is_shared=False)
        return request

    @asynccontextmanager
    async def reading_pass(self, placements: Sequence[Placement]) -> AsyncIterator[None]:
        build_request = partial(self._request, placements)
        self._stream = Stream(
            self._session, build_request, None, self._read_ahead_nbytes, in_given_order=True
        )
        self._count = 0
        try:
            async with aclosing(self._stream):
                yield
        finally:
            self._held.clear()

    async def ready(self, count: int) -> None:
        large_nbytes = max(self._read_ahead_nbytes, BLOCK_NBYTES)
        while self._count < count:
            while getattr(self._held.get(self._count - 1), "nbytes", 0) > large_nbytes:
                self._dropped.clear()
                await self._dropped.wait()
            _, self._held[self._count] = await anext(self._stream)
            self._copied[self._count] = 0
            self._count += 1

    def gather(self, parts: Sequence[BlockPart], buffer: memoryview, /) -> None:
        address = address_of(buffer)
        for part in parts:
            source = self._held[part.number].data_ptr() + part.start
            ctypes.memmove(address + part.position, source, part.nbytes)

    def release(self, parts: Sequence[BlockPart]) -> None:
        for part in parts:
            self._copied[part.number] += part.nbytes
            if self._copied[part.number] == part.entry.nbytes:
                del self._held[part.number], self._copied[part.number]
                self._dropped.set()

    def check_unchanged(self) -> None:
        pass
