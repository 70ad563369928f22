"""`convert`."""

import asyncio
import ctypes
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor._catalog import renamed
from aiotensor._client import Client, access
from aiotensor._keys import Keys, checked_keys
from aiotensor._memory import address_of
from aiotensor._opening import Opening
from aiotensor._options import (
    URL,
    AnyClient,
    Checksum,
    DType,
    Rename,
    Select,
    StorageOptions,
    Verify,
)
from aiotensor._publishing import Receipt, Saving, publish
from aiotensor._reading import Reading
from aiotensor._stream import Stream
from aiotensor._tracebacks import forgetful
from aiotensor.drivers.options import check_flags
from aiotensor.format import dtypes, tree
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import Notes, TensorEntry, Tree
from aiotensor.pipeline.budget import Allocator, pageable
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.saving import BLOCK_NBYTES, Part

if TYPE_CHECKING:
    from aiotensor.pipeline.casting import Casting
    from aiotensor.pipeline.request import Request


class _Default(Enum):
    NOT_GIVEN = "not given"


@forgetful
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
    saving = Saving(
        metadata, format, new_keys, checksum, max_shard_bytes, prune, overwrite, durable, progress
    )
    saving.keys_of_superseded += checked_keys(key)
    async with AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(Client())
        way = await stack.enter_async_context(access(destination, client, destination_options))
        saving.format_for(way)
        opening = Opening(root, verify, expect, key, None, u16_as_bfloat16, client, source_options)
        reading = await stack.enter_async_context(opening.open(source))
        if reading.opened.manifest.format == "onnx" and reading.opened.url == way.url and not flat:
            raise ValueError("this would replace a model by its bare weights; flat=True allows it")
        if metadata is None:
            saving.metadata = reading.opened.manifest.metadata
        relay = _Relay(reading, keeps_ids=metadata is None)
        await reading.in_worker(partial(relay.choose, flat, select, rename, dtype))
        return await publish(way, saving, relay)


class _Relay:
    """Supplies a save from a stream, holding each tensor only until it has been copied out."""

    allocator: Allocator = staticmethod(pageable)

    def __init__(self, reading: Reading, *, keeps_ids: bool) -> None:
        self.tree: Tree = None
        self._reading = reading
        self._keeps_ids = keeps_ids
        self._delivery = Delivery()
        self._window_nbytes = reading.resources.budget.limit // 4
        self._outputs: dict[tuple[TensorEntry, str], TensorEntry] = {}
        self._origins: dict[TensorEntry, tuple[str, TensorEntry]] = {}
        self._stream: Stream
        self._held: dict[int, Any] = {}
        self._copied: dict[int, int] = {}
        self._count = 0
        self._dropped = asyncio.Event()

    def choose(self, flat: bool, select: Select, rename: Rename, dtype: DType) -> None:
        from aiotensor.pipeline.casting import Casting  # imports torch, so only in a worker

        catalog = self._reading.catalog
        is_flat = flat or select is not None or rename is not None
        chosen = renamed(catalog.select(select), rename) if is_flat else catalog.tree
        for name, leaf in tree.leaves(chosen):
            if not isinstance(leaf, TensorEntry | None | bool | int | float | str | bytes):
                raise TypeError(
                    f"{name!r} is {leaf!r}, which cannot be stored; flat=True leaves it out"
                )
        left_out = self._reading.opened.manifest.left_out
        if left_out and (not (flat or select is not None) or not catalog.entries):
            advice = "; flat=True leaves that out" if catalog.entries else ""
            raise TypeError(f"{', '.join(left_out[:5])} cannot be converted{advice}")
        self.tree = tree.replace_leaves(chosen, TensorEntry, partial(self._output, Casting(dtype)))

    def _output(self, casting: "Casting", name: str, entry: TensorEntry) -> TensorEntry:
        dtype = casting.dtype_for(name, entry) if entry.kind == "tensor" else entry.dtype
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

    def _request(self, placements: Sequence[Placement]) -> "Request":
        request = self._delivery.request()
        for _, output in placements:
            request.want(*self._origins[output], dtype=output.dtype, is_shared=False)
        return request

    @asynccontextmanager
    async def one_pass(self, placements: Sequence[Placement]) -> AsyncIterator[None]:
        make = partial(self._request, placements)
        self._stream = Stream(self._reading, make, None, self._window_nbytes, in_given_order=True)
        self._count = 0
        try:
            async with aclosing(self._stream):
                yield
        finally:
            self._held.clear()

    async def ready(self, count: int) -> None:
        large_nbytes = max(self._window_nbytes, BLOCK_NBYTES)
        while self._count < count:
            while getattr(self._held.get(self._count - 1), "nbytes", 0) > large_nbytes:
                self._dropped.clear()
                await self._dropped.wait()
            _, self._held[self._count] = await anext(self._stream)
            self._copied[self._count] = 0
            self._count += 1

    def copy_out(self, parts: Sequence[Part], buffer: memoryview, /) -> None:
        address = address_of(buffer)
        for part in parts:
            source = self._held[part.number].data_ptr() + part.start
            ctypes.memmove(address + part.position, source, part.nbytes)

    def done_with(self, parts: Sequence[Part]) -> None:
        for part in parts:
            self._copied[part.number] += part.nbytes
            if self._copied[part.number] == part.entry.nbytes:
                del self._held[part.number], self._copied[part.number]
                self._dropped.set()

    def check_unchanged(self) -> None:
        pass
