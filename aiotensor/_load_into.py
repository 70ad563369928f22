"""`load_into`."""

import threading
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from aiotensor._errors import AiotensorError
from aiotensor._keys import Keys
from aiotensor._opening import Opening
from aiotensor._options import (
    URL,
    AnyClient,
    Device,
    DType,
    Rename,
    Select,
    Slices,
    StorageOptions,
    Transform,
    Verify,
)
from aiotensor._tracebacks import forgetful
from aiotensor._workers import Workers
from aiotensor.drivers.options import check_flags
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.progress import Progress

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


@forgetful
async def load_into(
    module: "torch.nn.Module",
    url: URL,
    *,
    strict: bool = True,
    atomic: bool = False,
    lock: Lock = None,
    device: Device = "cpu",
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
    delivery = Delivery(device=device, dtype=dtype, transform=transform, progress=progress)
    opening = Opening(root, verify, expect, key, format, u16_as_bfloat16, client, storage_options)
    async with opening.open(url) as reading:

        def begin() -> "Filling":
            from aiotensor.modules.filling import Filling
            from aiotensor.modules.matching import match

            matched = match(module, reading.catalog, select, slices, rename)
            return Filling(delivery, matched, strict=strict, atomic=atomic)

        filling = await reading.prepare(begin)
        try:
            await reading.run(filling, progress)
            await _commit(filling, atomic, lock, reading.resources.workers)
        except BaseException as error:
            _tell_changes(error, filling.changed())
            raise
        finally:
            await reading.drop(filling)
        matched = filling.matched
        return LoadReport(matched.loaded, matched.missing + matched.left_meta, matched.unexpected)


async def _commit(filling: "Filling", atomic: bool, lock: Lock, workers: Workers) -> None:
    await workers.run(filling.prepare_commit)
    own = Workers("commit", 1)  # not queued behind other calls' jobs, nor in their way
    try:
        if isinstance(lock, AbstractAsyncContextManager):
            async with lock:
                await own.finish(filling.commit)
        elif lock is not None:
            cancelled = threading.Event()
            await own.run(_commit_holding, lock, filling, cancelled, interrupt=cancelled.set)
        elif atomic:  # on a thread still, as selecting a device here would change the caller's
            own.submit(filling.commit).result()
        else:
            await own.finish(filling.commit)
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
