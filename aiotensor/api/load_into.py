"""`load_into`, which fills the parameters and buffers of an existing module."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.commit_lock import Lock, check_lock, commit_with_lock
from aiotensor.api.docstrings import with_option_docs
from aiotensor.api.options import URL, DeviceLike, DType, StorageOptions, Transform
from aiotensor.core.calls import public_call
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import AiotensorError, error_context
from aiotensor.core.threads import ThreadPool
from aiotensor.core.warnings import worker_context
from aiotensor.pipeline.keys import Keys, Trust
from aiotensor.pipeline.load.patch import prepare_patches
from aiotensor.pipeline.open_options import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Catalog, Rename, Select, Selection, Slices
from aiotensor.pipeline.wanted import Wanted
from aiotensor.tensors.options import CudaContext, TensorOptions

if TYPE_CHECKING:
    import torch

    from aiotensor.modules.filling import FillRequest
    from aiotensor.modules.matching import ModuleMatch
    from aiotensor.modules.patching import ModulePatches

_MAX_NAMES_IN_MESSAGE = 20


@dataclass(frozen=True)
class LoadReport:
    """The result of `load_into`.

    Attributes:
        loaded: The names that were loaded into the module.
        missing: The names that the module has, but that got no value from the checkpoint.
        unexpected: The names that the checkpoint has, but the module lacks.
        digest: The digest of the .aiot checkpoint that was loaded, or None for other formats.
        metadata: The strings that were saved with the checkpoint.
        step: The step that a `CheckpointManager` loaded, or None for any other load.

    Two reports are equal if their three lists are.
    """

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    digest: str | None = field(default=None, compare=False)
    metadata: dict[str, str] = field(default_factory=dict, compare=False)
    step: int | None = field(default=None, compare=False)


@with_option_docs
@public_call
async def load_into(
    module: torch.nn.Module,
    url: URL,
    *,
    strict: bool = True,
    atomic: bool = False,
    lock: Lock = None,
    patch: bool = False,
    device: DeviceLike = "cpu",
    root: str | None = None,
    select: Select = None,
    slices: Slices = None,
    rename: Rename = None,
    transform: Transform = None,
    dtype: DType = None,
    verify: Verify = True,
    expect: str | None = None,
    trust: Trust = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Fill a module's parameters and buffers from a checkpoint, in place.

    Existing tensors keep their memory, device, dtype and strides, and no second copy of the model
    is needed. Tensors on the meta device (see `empty_weights`) are replaced by real tensors, so
    create the optimizer afterwards. Tied weights stay tied.

    The result is that of `load_state_dict`. A submodule with load hooks, lazy parameters or tensor
    subclasses loads itself, from a copy of its values on the CPU.

    A model in `torch.compile`, DDP or `DataParallel` loads the checkpoint of its plain twin, and
    the other way round, if the names leave no doubt. The report has the names of `module`.

    Except in such submodules, names and shapes are checked before the module is touched. A later
    error can leave the module partly written, unless `atomic` is true. Such an error names the
    changed tensors in its message, and lists all of them in its `changed` attribute.

    Args:
        module: The module to fill.
        strict: If true, missing and unexpected names are errors. With `select`, only the
            selected names count. A wrong shape is always an error.
        atomic: If true, fetch and verify a full copy on the host first, so that a failure
            leaves the module untouched. The copy is then committed while `lock` is held.
            Without a lock, it is committed in one step that blocks the event loop.
        lock: A lock to hold during the commit, such as an `asyncio.Lock` or a
            `threading.Lock`. Any context manager works. It needs `atomic=True`. The
            blocking call refuses an `asyncio.Lock`, because it runs on another event loop.
        patch: If true and the checkpoint is a delta, fetch only the changes for each tensor
            that holds one of its bases, and apply them at the commit. No full copy is staged
            for those. Their results are verified first, and other tensors load as usual.
        device: Where to create the tensors that are on the meta device. If there are any,
            the module's CPU buffers move there too. Other tensors stay where they are.
        dtype: As for `load`, but only for tensors that are on the meta device. By default,
            they get the dtype that the module declares.

    Returns:
        A `LoadReport` of the names that were loaded, missing and unexpected.

    Raises:
        MismatchError: The checkpoint does not fit the module. Its attributes `missing` and
            `unexpected` have all the names that its message summarizes.
        NotFoundError: Nothing is stored at the URL.
        AccessError: The store refused the credentials.
        TransportError: The store failed or was out of reach, after any retries.
        SourceChangedError: The checkpoint was replaced while it was being read, or the
            application freed or replaced one of the module's tensors during the load.
        FormatError: The object is not a checkpoint that this release can read.
        IntegrityError: The bytes are damaged, or fail `expect`, `trust` or `verify="required"`.
        WrongKeyError: None of the keys opens the checkpoint.
        TypeError, ValueError: An argument is wrong, or a tensor's storage has been freed.

    Example:
        await aiotensor.save(torch.nn.Linear(8, 4), "model.aiot")
        model = torch.nn.Linear(8, 4)
        report = await aiotensor.load_into(model, "model.aiot")
        assert report.loaded == ["weight", "bias"]
    """
    check_flags(strict=strict, atomic=atomic, patch=patch)
    check_lock(lock, atomic)
    tensor_options = TensorOptions(
        device=device, dtype=dtype, transform=transform, progress=progress
    )
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16, trust)
    selection, wanted = select_for_module(select, slices, rename)
    async with open_session(url, open_options, client, storage_options, wanted) as session:
        run, in_context = session.run_in_worker, tensor_options.cuda_context.run
        match = partial(_match, module, session.catalog, selection, root)
        build = partial(_build_request, tensor_options, strict, atomic)
        if patch and session.opened.manifest.bases and transform is None:
            matched = await run(in_context, match)
            patches = await run(in_context, partial(_find_patches, matched, tensor_options))
            patches.keep(await prepare_patches(session, patches.patches, progress))
            filling = await run(in_context, partial(build, matched, patches))
            if not any(part.nbytes for part in filling.parts):
                progress = None  # the patches have reported all that is fetched
        else:
            filling = await run(in_context, lambda: build(match(), None))
        await session.plan(filling)
        try:
            await session.transfer(filling, progress)
            with error_context(session.opened.url):
                await _commit(filling, atomic, lock, tensor_options.cuda_context)
        except BaseException as error:
            _report_changes(error, filling.changed_names())
            raise
        finally:
            await session.drop(filling)
        matched, manifest = filling.matched, session.opened.manifest
        missing, metadata = matched.missing + matched.still_meta, dict(manifest.metadata)
        return LoadReport(matched.loaded, missing, matched.unexpected, manifest.digest, metadata)


def select_for_module(select: Select, slices: Slices, rename: Rename) -> tuple[Selection, Wanted]:
    """Return the selection to match with a module, and the tensors whose shards that needs."""
    # With `rename`, the names that are not selected decide which of the module's are missing.
    if rename is not None:
        return Selection(select, slices, rename), Wanted()
    wanted = Wanted(select, slices)
    return Selection(wanted.select, slices), wanted


# The next three functions import torch, so they run only in a worker.


def _match(
    module: torch.nn.Module, catalog: Catalog, selection: Selection, root: str | None
) -> ModuleMatch:
    from aiotensor.modules.matching import match_module

    return match_module(module, catalog, selection, root, delegating=True)


def _find_patches(matched: ModuleMatch, options: TensorOptions) -> ModulePatches:
    from aiotensor.modules.patching import ModulePatches

    disputed = {pair.slot for pair in matched.overridden}
    delegated = {slot for d in matched.delegates for slot in d.slots.values() if slot.is_plain}
    return ModulePatches(matched.pairs, disputed | delegated, options.cuda_context)


def _build_request(
    options: TensorOptions,
    strict: bool,
    atomic: bool,
    matched: ModuleMatch,
    patches: ModulePatches | None,
) -> FillRequest:
    from aiotensor.modules.filling import FillRequest

    return FillRequest(options, matched, strict=strict, atomic=atomic, patches=patches)


async def _commit(
    filling: FillRequest, atomic: bool, lock: Lock, cuda_context: CudaContext
) -> None:
    """Apply what was staged to the module. A commit that has begun is not interrupted."""
    commit = partial(cuda_context.run, filling.commit)
    # A separate thread, so that the commit neither waits for other calls' jobs nor delays them.
    thread = ThreadPool("commit", 1)
    try:
        await thread.run(cuda_context.run, filling.prepare_commit)
        if isinstance(lock, AbstractAsyncContextManager):
            async with lock:
                await thread.run_shielded(commit)
        elif lock is not None:
            await commit_with_lock(lock, commit)
        elif atomic:
            # Block the loop, so that no other task sees a half-written module. The commit still
            # runs on the thread, because selecting a CUDA device here would change the caller's.
            thread.submit(worker_context().run, commit).result()
        else:
            await thread.run_shielded(commit)
    finally:
        thread.shutdown()
    await cuda_context.catch_up()  # the module's own code may have queued kernels


def _report_changes(error: BaseException, changed: list[str]) -> None:
    """Record on `error` which of the module's tensors were changed before the failure."""
    if changed:
        listed = ", ".join(map(repr, changed[:_MAX_NAMES_IN_MESSAGE]))
        more = ", ..." if len(changed) > _MAX_NAMES_IN_MESSAGE else ""
        note = f"{len(changed)} of the module's tensors were changed: {listed}{more}"
    else:
        note = "the module is unchanged"
    vars(error)["changed"] = changed
    if isinstance(error, AiotensorError):
        error.args = (f"{error.args[0] if error.args else ''}; {note}",)
    else:
        error.add_note(note)
