"""The blocking `CheckpointManager`: an async one on the loop thread of a blocking client."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from aiotensor.api.blocking import blocking
from aiotensor.api.blocking_save import SaveHandle, blocking_start_save
from aiotensor.api.client import BlockingClient, Client
from aiotensor.api.docstrings import blocking_docstring
from aiotensor.api.options import Checksum, DType, StorageOptions
from aiotensor.api.pending import PendingSave
from aiotensor.core.checks import checked_seconds
from aiotensor.pipeline.keys import Keys, Sign, Trust
from aiotensor.runs.manager import CheckpointManager

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _blocking_method(
    method: Callable[Concatenate[CheckpointManager, _P], Awaitable[_T]],
) -> Callable[Concatenate[BlockingManager, _P], _T]:
    def call(self: BlockingManager, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = self._run(lambda inner: method(inner, *args, **kwargs))
        return result

    twin = wraps(method)(call)
    twin.__doc__ = blocking_docstring(method.__doc__)
    return twin


class BlockingManager:
    """The implementation of `aiotensor.sync.CheckpointManager`.

    A forked child gets an async manager of its own, and leaves its parent's saves to the parent.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        full_every: int | None = None,
        key: Keys = None,
        sign: Sign = None,
        trust: Trust = None,
        compress: bool = False,
        checksum: Checksum = "xxh3",
        max_shard_bytes: int | str | None = None,
        durable: bool = True,
        group: ProcessGroup | None = None,
        client: BlockingClient | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(client, BlockingClient | None):
            raise TypeError("a blocking call takes an aiotensor.sync.Client")
        new_manager = partial(
            CheckpointManager,
            keep=keep,
            full_every=full_every,
            key=key,
            sign=sign,
            trust=trust,
            compress=compress,
            checksum=checksum,
            max_shard_bytes=max_shard_bytes,
            durable=durable,
            group=group,
            storage_options=storage_options,
        )
        self._idle_manager = new_manager(folder)  # validates the arguments, and never runs a call
        self._new_manager = partial(new_manager, self._idle_manager._folder)  # now absolute
        self._client, self._owns_client = client or BlockingClient(), client is None
        self._by_process: dict[int, CheckpointManager] = {}
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(is_failing=error is not None)

    def close(self) -> None:
        """Wait for the saves that are still running, and release the manager's memory and threads.

        Ctrl-C during this call cancels those saves.

        Raises:
            AiotensorError: A save failed, and no earlier call has raised its error.
        """
        self._close(is_failing=False)

    def _close(self, *, is_failing: bool) -> None:
        try:
            if not self._is_closed and os.getpid() in self._by_process:
                self._run(lambda inner: inner._close(is_failing=is_failing))
        finally:
            self._is_closed = True
            if self._owns_client:
                self._client.close()

    async def _on_loop(
        self, start: Callable[[CheckpointManager], Awaitable[Any]], *, client: Client
    ) -> Any:
        if os.getpid() not in self._by_process:
            self._by_process[os.getpid()] = self._new_manager(client=client)
        return await start(self._by_process[os.getpid()])

    def _run(
        self, start: Callable[[CheckpointManager], Awaitable[Any]], bridge: Any = blocking
    ) -> Any:
        if self._is_closed:
            raise ValueError("the CheckpointManager is closed")
        return bridge(self._on_loop)(start, client=self._client)

    def save(
        self,
        state: object,
        step: int,
        *,
        metadata: Mapping[str, str] | None = None,
        files: Mapping[str, bytes] | None = None,
        dtype: DType = None,
    ) -> None:
        # The job outlives this call, so it must not keep the caller's tensors alive.
        states = [state]
        del state
        options: Any = {"metadata": metadata, "files": files, "dtype": dtype}
        started: list[PendingSave] = []

        async def start(inner: CheckpointManager) -> PendingSave:
            started.append(await inner._start_save(states.pop(), step, **options))
            return started[0]

        try:
            self._run(start, partial(blocking_start_save, handle_type=SaveHandle))
        except BaseException:
            # Ctrl-C has cancelled this save. That must not make the caller's last save fail.
            if started:
                self._by_process[os.getpid()]._saves.mark_interrupted(started[0])
            raise

    def watch(self, interval: float = 0.5) -> Iterator[int]:
        checked_seconds("interval", interval)
        seen = -1
        while True:
            if (step := self._run(partial(CheckpointManager._poll, after=seen))) is None:
                time.sleep(interval)
            else:
                yield (seen := step)

    def url(self, step: int) -> str:
        return self._idle_manager.url(step)

    save.__doc__ = blocking_docstring(CheckpointManager.save.__doc__)
    watch.__doc__ = blocking_docstring(CheckpointManager.watch.__doc__)
    url.__doc__ = CheckpointManager.url.__doc__
    wait = _blocking_method(CheckpointManager.wait)
    steps = _blocking_method(CheckpointManager.steps)
    latest = _blocking_method(CheckpointManager.latest)
    load = _blocking_method(CheckpointManager.load)
    load_into = _blocking_method(CheckpointManager.load_into)
    delete = _blocking_method(CheckpointManager.delete)
