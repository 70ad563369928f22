"""`load_into`."""

import threading
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from aiotensor.api.client import AnyClient, open_session
from aiotensor.api.options import URL, DeviceLike, DType, StorageOptions, Transform
from aiotensor.core.checks import check_flags
from aiotensor.core.errors import AiotensorError
from aiotensor.core.threads import ThreadPool
from aiotensor.core.tracebacks import clears_frames
from aiotensor.pipeline.keys import Keys
from aiotensor.pipeline.open import OpenOptions, Verify
from aiotensor.pipeline.progress import Progress
from aiotensor.pipeline.selection import Catalog, Rename, Select, Selection, Slices
from aiotensor.tensors.options import TensorOptions

if TYPE_CHECKING:
    import torch

    from aiotensor.modules.filling import Filling

Lock: TypeAlias = AbstractAsyncContextManager[Any] | AbstractContextManager[Any] | None

_NAMES_IN_A_MESSAGE = 20


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    missing: list[str]
    """What the module has and was not given."""
    unexpected: list[str]
    """What the checkpoint has and the module has no place for."""


@clears_frames
async def load_into(
    module: "torch.nn.Module",
    url: URL,
    *,
    strict: bool = True,
    atomic: bool = False,
    lock: Lock = None,
    device: DeviceLike = "cpu",
    root: str | None = None,
    select: Select = None,
    slices: Slices = None,
    rename: Rename = None,
    transform: Transform = None,
    dtype: DType = None,
    verify: Verify = True,
    expect: str | None = None,
    key: Keys = None,
    format: str | None = None,
    u16_as_bfloat16: bool = False,
    progress: Progress = None,
    client: AnyClient = None,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Fill a module's parameters and buffers in place, and make those on the meta device real.

    Names and shapes are checked before anything is touched. An error after that lists the
    tensors that were changed, in its message and as `changed`. With `atomic`, a full copy is
    verified on the host first, and then committed while holding `lock`, or else in one step that
    blocks the loop.

        report = await aiotensor.load_into(model, "model.aiot")
    """
    check_flags(strict=strict, atomic=atomic)
    if lock is not None and not atomic:
        raise ValueError("lock is held for the commit of atomic=True, and has no use without it")
    if not isinstance(lock, AbstractAsyncContextManager | AbstractContextManager | None):
        raise TypeError(f"lock must be a context manager, not {type(lock).__name__}")
    tensor_options = TensorOptions(
        device=device, dtype=dtype, transform=transform, progress=progress
    )
    open_options = OpenOptions(root, verify, expect, key, format, u16_as_bfloat16)
    async with open_session(url, open_options, client, storage_options) as session:
        selection = Selection(select, slices, rename)
        filling = await session.run_in_worker(
            _build_request, module, session.catalog, selection, tensor_options, strict, atomic
        )
        await session.plan(filling)
        try:
            await session.transfer(filling, progress)
            await _commit(filling, atomic, lock, session.resources.workers)
        except BaseException as error:
            _tell_changes(error, filling.changed())
            raise
        finally:
            await session.drop(filling)
        matched = filling.matched
        return LoadReport(matched.loaded, matched.missing + matched.left_meta, matched.unexpected)


def _build_request(
    module: "torch.nn.Module",
    catalog: Catalog,
    selection: Selection,
    options: TensorOptions,
    strict: bool,
    atomic: bool,
) -> "Filling":
    from aiotensor.modules.filling import Filling  # imports torch, so only in a worker
    from aiotensor.modules.matching import match

    return Filling(options, match(module, catalog, selection), strict=strict, atomic=atomic)


async def _commit(filling: "Filling", atomic: bool, lock: Lock, workers: ThreadPool) -> None:
    await workers.run(filling.prepare_commit)
    own = ThreadPool("commit", 1)  # not queued behind other calls' jobs, nor in their way
    try:
        if isinstance(lock, AbstractAsyncContextManager):
            async with lock:
                await own.run_shielded(filling.commit)
        elif lock is not None:
            cancelled = threading.Event()
            await own.run(_commit_holding, lock, filling, cancelled, interrupt=cancelled.set)
        elif atomic:  # on a thread still, as selecting a device here would change the caller's
            own.submit(filling.commit).result()
        else:
            await own.run_shielded(filling.commit)
    finally:
        own.shutdown()


def _commit_holding(lock: Any, filling: "Filling", cancelled: threading.Event) -> None:
    with ExitStack() as holding:
        if hasattr(lock, "acquire"):
            while not lock.acquire(timeout=0.02):
                if cancelled.is_set():
                    return
            holding.callback(lock.release)
        else:
            holding.enter_context(lock)
        if not cancelled.is_set():
            filling.commit()


def _tell_changes(error: BaseException, changed: list[str]) -> None:
    listed = ", ".join(map(repr, changed[:_NAMES_IN_A_MESSAGE]))
    more = ", ..." if len(changed) > _NAMES_IN_A_MESSAGE else ""
    note = f"{len(changed)} of the module's tensors were changed: {listed}{more}"
    note = note if changed else "the module is unchanged"
    vars(error)["changed"] = changed
    if isinstance(error, AiotensorError):
        error.args = (f"{error.args[0] if error.args else ''}; {note}",)
    else:
        error.add_note(note)
