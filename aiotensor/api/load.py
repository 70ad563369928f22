"""`load`, which reads a checkpoint into new tensors, and the steps that other calls reuse."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, DeviceLike, DType, Framework, StorageOptions, Transform
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.format import tree
from aiotensor.format.manifest import TensorEntry
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.session import ReadSession
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Catalog, Rename, Select, Selection, Selector, Slices
from aiotensor.pipeline.skipped import warn_of
from aiotensor.pipeline.wanted import Wanted
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    from aiotensor.tensors.request import TensorRequest


@with_option_docs
@public_call
async def load(
    url: URL,
    *,
    device: DeviceLike = "cpu",
    root: str | None = None,
    select: Select = None,
    slices: Slices = None,
    rename: Rename = None,
    transform: Transform = None,
    dtype: DType = None,
    flat: bool = False,
    framework: Framework = "torch",
    mmap: bool = False,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Load a checkpoint from any store, in any supported format.

    Every tensor is verified against the checksums that the file has, and all tensors come from one
    version of the checkpoint. Each tensor is writable, owns its memory (except with ties and
    `mmap`), and is ready on any CUDA stream. Nothing in the file is executed. Cancelling the call
    stops the transfer. If the file has tensors that cannot be returned, an `AiotensorWarning` names
    them.

    The options apply in the order `root`, `select`, `slices`, `rename`, `transform`, `dtype`.

    Returns:
        The tree of dicts, lists, tensors and other values that was saved. With `flat`, `select`,
        `slices` or `rename`, a dict of tensors by flat name.

    Raises:
        NotFoundError: Nothing is stored at the URL.
        AccessError: The store refused the credentials.
        TransportError: The store failed or was out of reach, after any retries.
        SourceChangedError: The checkpoint was replaced while it was being read.
        FormatError: The object is not a checkpoint that this release can read.
        IntegrityError: The bytes are damaged, or fail `expect`, `trust` or `verify="required"`.
        WrongKeyError: None of the keys opens the checkpoint.
        TypeError, ValueError: An argument is wrong, or names a tensor that does not exist.

    Example:
        await aiotensor.save({"model": {"weight": torch.ones(4, 8)}, "step": 7}, "run.aiot")
        state = await aiotensor.load("run.aiot")
        weights = await aiotensor.load("run.aiot", root="model", dtype=torch.bfloat16)
    """
    check_flags(flat=flat, mmap=mmap)
    tensor_options = TensorOptions(
        device=device, dtype=dtype, framework=framework, transform=transform, progress=progress
    )
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16, trust)
    wanted = Wanted(select, slices)
    async with open_session(url, open_options, client, storage_options, wanted) as session:
        if select is None and slices is None and not root:
            # Every shard is wanted. Opening them at once leaves a save less time to prune them.
            await session.open_shards()
            await session.link_bases()
        return await load_from(
            session, Selection(wanted.select, slices, rename, flat), tensor_options, mmap
        )


async def load_from(
    session: ReadSession, selection: Selection, options: TensorOptions, mmap: bool
) -> Any:
    """Load from a checkpoint that is already open."""
    if mmap and session.opened.manifest.is_encrypted:
        raise ValueError("mmap=True cannot map an encrypted file")
    request = await session.run_in_worker(build_request, session.catalog, selection, options)
    if mmap:
        await _map_tensors(session, request, options.progress)
    if request.parts or not mmap:
        await session.plan(request, preallocate=not mmap)
        await session.transfer(request, options.progress)
    state = await session.run_in_worker(request.take_results)
    if mmap:  # mapped tensors are transformed only now, and a transform may queue GPU work
        await options.cuda_context.catch_up()
    return state


def build_request(catalog: Catalog, selection: Selection, options: TensorOptions) -> TensorRequest:
    """List the tensors to read, and the form to give each. Runs in a worker: it imports torch."""
    request = options.new_request()
    if catalog.has_torchao_parts:
        catalog = _with_whole_weights(catalog, selection, options)
    if selection.is_flat:
        selector = Selector(selection.select, catalog.entries)
        warn_of(catalog.left_out(selector))
        selected = catalog.pick(selector, selection.slices, selection.rename)
        request.tree = {
            name: request.add_tensor(name, entry, ranges)
            for name, (entry, ranges) in selected.items()
        }
    else:
        warn_of(catalog.left_out())
        add_tensor = partial(request.add_tensor, in_tree=True)
        request.tree = tree.replace_leaves(catalog.tree, TensorEntry, add_tensor)
    return request


def _with_whole_weights(catalog: Catalog, selection: Selection, options: TensorOptions) -> Catalog:
    """Put the parts of each quantized weight together, unless an option is about the parts."""
    from aiotensor.tensors import quantized  # the request has already imported torch

    wants_parts = selection.flat or selection.slices is not None or options.transform is not None
    if wants_parts or options.framework != "torch":
        return catalog
    grouped = quantized.group_parts(catalog)
    try:
        Selector(selection.select, grouped.entries)
    except ValueError:  # a name or a pattern may match only parts
        return catalog
    return grouped


async def _map_tensors(session: ReadSession, request: TensorRequest, progress: Progress) -> None:
    """Map the tensors that can be mapped, and leave the others in `request` to be read.

    Mapped bytes are verified by reading the file, because a fault in a mapping kills the process.
    """
    from aiotensor.tensors.mapped import map_tensors  # the request has already imported torch

    await session.resolve_extents(request)
    to_verify = await session.run_in_worker(map_tensors, request, session.opened.readers)
    if session.verifying and to_verify.parts:
        await session.plan(to_verify)
        await session.transfer(to_verify, progress)
