"""`convert`, which copies a checkpoint by feeding a stream of its tensors into a save."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from aiotensor.api.client import AnyClient, Client, locate, open_session
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, Checksum, DType, StorageOptions
from aiotensor.api.stream import Stream
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.memory import address_of
from aiotensor.core.sizes import Size
from aiotensor.core.warnings import list_names, warn
from aiotensor.format import dtypes, registry, torchao, tree
from aiotensor.format.checksums import BLAKE3
from aiotensor.format.encoding import Placement
from aiotensor.format.manifest import TensorEntry, Tree
from aiotensor.pipeline.budget import Allocator, allocate_pageable
from aiotensor.pipeline.companions import CompanionFiles
from aiotensor.pipeline.keys import Keys, Sign, Trust, checked_keys
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.save.blocks import BLOCK_NBYTES, BlockPart
from aiotensor.pipeline.save.commit import Receipt, publish
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.pipeline.selection import Rename, Select, Selector, apply_rename
from aiotensor.pipeline.skipped import describe, warn_of, warn_of_dropped_values
from aiotensor.pipeline.wanted import Wanted
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.casting import DtypeRule
    from aiotensor.tensors.request import TensorRequest


class _Default(Enum):
    """The default of `new_key`, where None has a meaning: do not encrypt the copy."""

    NOT_GIVEN = "not given"

    def __repr__(self) -> str:
        return "<not given>"


@with_option_docs
@public_call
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
    trust: Trust = None,
    key: Keys = None,
    new_key: Keys | _Default = _Default.NOT_GIVEN,
    u16_as_bfloat16: bool = False,
    metadata: Mapping[str, str] | None = None,
    files: bool | Mapping[str, bytes] | None = None,
    format: str | None = None,
    checksum: Checksum | None = None,
    compress: bool = False,
    sign: Sign = None,
    max_shard_bytes: Size | None = None,
    prune: bool = False,
    overwrite: bool = True,
    durable: bool = True,
    progress: Progress = None,
    client: AnyClient = None,
    source_options: StorageOptions = None,
    destination_options: StorageOptions = None,
) -> Receipt:
    """Copy a checkpoint to another store or format, without loading all of it.

    The source is verified as it is read, and the copy is published all or nothing. Memory use is
    at most the client's budget plus one tensor and the companion files. If the destination's format
    cannot hold something, the call raises an error that names it. Tensors of the source that the
    copy still lacks are named in an `AiotensorWarning`. Writing safetensors reads the source twice.

    Args:
        source: The checkpoint to read: a local path, a URL or a binary file object.
        destination: Where to write the copy. It may be the same as `source`.
        flat: If true, write `{flat name: tensor}` and leave out all other values. A flat
            name is a tensor's path joined with dots. `select` and `rename` also flatten.
        select: The tensors to copy, by flat name. Pass a name, a glob, a compiled pattern,
            a list of these, or a function of the name. Other tensors are not fetched.
        key: The key that opens the source: 32 bytes or their 64 hexadecimal digits, a
            `Passphrase`, a `KeyProvider`, or a list of candidates.
        new_key: The key, or list of keys, to encrypt the copy with. It is required with
            `key`, so that nothing is decrypted by accident. Pass None for a plaintext copy.
        metadata: Strings to store instead of the source's metadata, which is copied by
            default. Passing any mapping, even `{}`, also drops Burn's parameter ids.
        files: True copies the companion files, such as the config and the tokenizer, and
            False leaves them out. A mapping of names to bytes is stored instead of them.
            By default, they are copied only from one .aiot file to another.
        checksum: "xxh3", or the cryptographic "blake3" that `expect` needs. By default, the
            copy has BLAKE3 checksums if the source does, and otherwise xxh3. Only .aiot and
            safetensors files store checksums.
        source_options: The `storage_options` of the source's store.
        destination_options: The `storage_options` of the destination's store.

    Returns:
        A `Receipt` with the URL, the size and the digest of the copy.

    Raises:
        AiotensorError: Reading or writing failed. `load` and `save` list the errors.
        TypeError, ValueError: An argument is wrong, or the copy would lose part of the
            source. With `flat=True`, values that are not tensors are left out instead.

    Example:
        await aiotensor.save(torch.nn.Linear(8, 4), "model.safetensors")
        await aiotensor.convert("model.safetensors", "model.aiot", dtype="bfloat16")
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
        metadata,
        format,
        new_keys,
        "xxh3" if checksum is None else checksum,
        max_shard_bytes,
        prune,
        overwrite,
        durable,
        progress,
        None if isinstance(files, bool) else files,
        compress,
        sign,
    )
    # When a checkpoint is converted in place, `key` opens the old index that lists its shards.
    save_options.keys_for_pruning += checked_keys(key)
    async with AsyncExitStack() as stack:
        client = client or await stack.enter_async_context(Client())
        location = await stack.enter_async_context(locate(destination, client, destination_options))
        # This rejects a bad destination before anything is read.
        output_format = save_options.format_for(location)
        open_options = OpenOptions(root, verify, expect, key, None, u16_as_bfloat16, trust)
        # A JSON index has its metadata in its shards, so copying the metadata needs all of them.
        wanted = None if metadata is None else Wanted(select)
        select = wanted.select if wanted else select
        reading = await stack.enter_async_context(AsyncExitStack())
        session = await reading.enter_async_context(
            open_session(source, open_options, client, source_options, wanted)
        )
        if (
            session.opened.manifest.format == "onnx"
            and session.opened.url == location.url
            and not flat
        ):
            raise ValueError("this would replace a model by its bare weights; flat=True allows it")
        if metadata is None:
            save_options.metadata = session.opened.manifest.metadata
        tensor_source = _StreamSource(session, keep_ids=metadata is None)
        await session.run_in_worker(tensor_source.build_tree, flat, select, rename, dtype)
        if checksum is None and tensor_source.has_blake3:
            if "checksum" in output_format.save_options:
                save_options.checksum = BLAKE3.name
            else:
                warn(
                    f"the copy loses the source's BLAKE3 checksums, as {output_format.name} has "
                    "none; .aiot keeps them, and checksum='xxh3' drops them without this warning"
                )
        if session.opened.manifest.signer and sign is None and output_format is registry.NATIVE:
            warn("the source is signed, but the copy is not; pass sign= to sign it")
        await session.link_bases()
        if files is True or files is None:
            save_options.files = await _source_files(session, output_format, files is True)
        await session.open_shards(tensor_source.source_files)
        # One stream at a time, because each stream reads ahead and may hold a large tensor.
        return await publish(
            location, save_options, tensor_source, serial=True, close_input=reading.aclose
        )


async def _source_files(
    session: ReadSession, output_format: registry.Format, is_requested: bool
) -> dict[str, bytes]:
    """Return the companion files to copy from the source."""
    companion_files, held = CompanionFiles(session), list(session.opened.manifest.files)
    if is_requested or (held and output_format is registry.NATIVE):
        contents = await companion_files.read_all()
        if not contents:
            warn("files=True found no companion files, so the copy has only the weights")
        return contents
    if held:
        warn(
            f"the copy lacks the companion files {list_names(held)}; files=True writes them beside "
            "it, and files=False drops them without this warning"
        )
    return {}


class _StreamSource:
    """The `TensorSource` of a conversion: it supplies a save with tensors from a `Stream`.

    Each tensor is held only until the save has copied all of its bytes into blocks. An "output"
    entry describes a tensor as the destination will store it.
    """

    allocator: Allocator = staticmethod(allocate_pageable)

    def __init__(self, session: ReadSession, *, keep_ids: bool) -> None:
        self.tree: Tree = None
        self.source_files: set[str] = set()
        """The files that hold the tensors of `tree`, named as in `Extent.source`."""
        self.has_blake3 = session.opened.manifest.is_tamper_proof
        """True if the source has BLAKE3 checksums."""
        self._session = session
        self._keep_ids = keep_ids
        self._tensor_options = TensorOptions()
        self._read_ahead_nbytes = session.resources.budget.limit // 4
        # Output entries by source entry and dtype, so that tied tensors stay tied.
        self._outputs: dict[tuple[TensorEntry, str], TensorEntry] = {}
        # The name and the source entry behind each output entry.
        self._origins: dict[TensorEntry, tuple[str, TensorEntry]] = {}
        self._stream: Stream
        # Both are keyed by the position of the tensor in the current reading pass.
        self._held: dict[int, Any] = {}
        self._copied_nbytes: dict[int, int] = {}
        self._num_received = 0
        self._tensor_released = asyncio.Event()

    def build_tree(self, flat: bool, select: Select, rename: Rename, dtype: DType) -> None:
        """Set `tree` to what will be saved, or raise if data would be lost. Runs in a worker."""
        from aiotensor.tensors.casting import DtypeRule  # imports torch, so only in a worker

        catalog = self._session.catalog
        is_flat = flat or select is not None or rename is not None
        selector = Selector(select, catalog.entries) if is_flat else None
        selected = apply_rename(catalog.select(selector), rename) if is_flat else catalog.tree
        omitted = self._session.opened.manifest.omitted
        may_omit = (flat or select is not None) and bool(catalog.entries)
        if omitted and not may_omit:
            advice = "; flat=True leaves that out" if catalog.entries else ""
            raise TypeError(f"{', '.join(omitted[:5])} cannot be converted{advice}")
        left_out = catalog.left_out(selector)
        for group in left_out:
            if group.stops_conversion and not may_omit:
                raise TypeError(f"the copy would lack {describe(group)}; flat=True leaves them out")
        warn_of(left_out)
        if is_flat and catalog.has_torchao_parts and (parts := torchao.stray_parts(selected)):
            warn(
                f"{list_names(parts)} will load as plain tensors; to keep a quantized weight "
                "whole, copy all of its parts and leave the endings of their names alone"
            )
        if is_flat and not flat and select is None:
            values = [n for n, _ in tree.leaves(catalog.tree) if n not in catalog.entries]
            warn_of_dropped_values(values, "rename")
        self.tree = tree.replace_leaves(
            selected, TensorEntry, partial(self._output_entry, DtypeRule(dtype))
        )

    def _output_entry(self, dtype_rule: DtypeRule, name: str, entry: TensorEntry) -> TensorEntry:
        dtype = dtype_rule.dtype_for(name, entry) if entry.kind == "tensor" else entry.dtype
        if (entry, dtype) not in self._outputs:
            nbytes = entry.nbytes // dtypes.ITEMSIZE[entry.dtype] * dtypes.ITEMSIZE[dtype]
            notes = entry.notes
            if notes and not self._keep_ids:
                notes = replace(notes, param_id=None) if notes.raw_dtype or notes.torchao else None
            output = TensorEntry(
                dtype, entry.shape, nbytes, kind=entry.kind, is_meta=entry.is_meta, notes=notes
            )
            self._outputs[entry, dtype] = output
            self._origins[output] = (name, entry)
            checksums = entry.extent.checksums
            self.has_blake3 |= checksums is not None and checksums.algorithm is BLAKE3
            self.source_files.add(entry.extent.source)
            self.source_files.update(tile.extent.source for tile in entry.tiles)
        return self._outputs[entry, dtype]

    def _build_request(self, placements: Sequence[Placement]) -> TensorRequest:
        request = self._tensor_options.new_request()
        for _, output in placements:
            request.add_tensor(*self._origins[output], dtype=output.dtype, is_shared=False)
        return request

    @asynccontextmanager
    async def reading_pass(self, placements: Sequence[Placement]) -> AsyncIterator[None]:
        """Stream the tensors of `placements`, in that order, for the length of the block."""
        build_request = partial(self._build_request, placements)
        self._stream = Stream(
            self._session, build_request, None, self._read_ahead_nbytes, in_given_order=True
        )
        self._num_received = 0
        try:
            async with aclosing(self._stream):
                yield
        finally:
            self._held.clear()

    async def wait_ready(self, count: int) -> None:
        """Wait until the first `count` tensors of the pass have arrived."""
        large_nbytes = max(self._read_ahead_nbytes, BLOCK_NBYTES)
        while self._num_received < count:
            # Wait until a large tensor is released, so that two are never in memory at once.
            while getattr(self._held.get(self._num_received - 1), "nbytes", 0) > large_nbytes:
                self._tensor_released.clear()
                await self._tensor_released.wait()
            _, self._held[self._num_received] = await anext(self._stream)
            self._copied_nbytes[self._num_received] = 0
            self._num_received += 1

    def gather(self, parts: Sequence[BlockPart], buffer: memoryview, /) -> None:
        """Copy the parts into a block's buffer. Runs in a worker."""
        from aiotensor.tensors import ops  # imports torch, so only in a worker

        address = address_of(buffer)
        for part in parts:
            source = self._held[part.number].data_ptr() + part.start
            ops.memmove(address + part.position, source, part.nbytes)

    def release(self, parts: Sequence[BlockPart]) -> None:
        """Count the parts as copied, and drop each tensor that has been copied completely."""
        for part in parts:
            self._copied_nbytes[part.number] += part.nbytes
            if self._copied_nbytes[part.number] == part.entry.nbytes:
                del self._held[part.number], self._copied_nbytes[part.number]
                self._tensor_released.set()

    def check_unchanged(self, placements: Sequence[Placement]) -> None:
        """Do nothing, because no other code can reach the streamed tensors."""
