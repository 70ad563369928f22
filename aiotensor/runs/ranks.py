"""Saves and loads the steps of a run on a process group, through `torch.distributed.checkpoint`.

Background collectives on the trainer's own group would interleave with its gradients'. So a run
makes a gloo group of the same ranks, and uses it from one thread, for one save or load at a time.
Every method but `together` and `run` blocks, and is called on that thread.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, TypeVarTuple

import torch
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful

from aiotensor.core.threads import ThreadPool
from aiotensor.distributed import StorageReader, StorageWriter
from aiotensor.distributed._ranks import Ranks
from aiotensor.modules import dtensor
from aiotensor.pipeline.save.options import SaveOptions
from aiotensor.tensors.options import CudaContext

T = TypeVar("T")
Args = TypeVarTuple("Args")


class RunRanks:
    """The ranks that share a run. The first of them keeps the folder in order."""

    def __init__(self, group: Any, thread: ThreadPool) -> None:
        if distributed.get_rank(group) < 0:
            raise ValueError("this rank is not in the group")
        self._thread = thread
        self._group = distributed.new_group(
            distributed.get_process_group_ranks(group),
            backend="gloo",
            use_local_synchronization=True,
        )
        self.is_first = distributed.get_rank(self._group) == 0
        self._buffers: dict[object, torch.Tensor] = {}

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call one of the blocking methods. A collective cannot be left half way."""
        return await self._thread.run_shielded(function, *args)

    async def together(self, work: Callable[[], Awaitable[T]], *, first_only: bool = False) -> Any:
        """Await `work()` on every rank or on the first, and raise on all if it raises on any.

        Returns the result of the first rank with `first_only`, and otherwise this rank's own.
        """
        try:
            result = await work() if self.is_first or not first_only else None
        except BaseException as error:
            await self.run(Ranks(self._group, CudaContext()).exchange_errors, error)
            raise
        if others_error := await self.run(Ranks(self._group, CudaContext()).exchange_errors, None):
            raise others_error
        return (await self.run(self.gather, result))[0] if first_only else result

    def gather(self, value: object) -> list[Any]:
        return Ranks(self._group, CudaContext()).all_gather(value)

    def snapshot(self, state: object) -> dcp.SavePlanner:
        """Copy this rank's part of the state, over the copy of the previous save."""
        if isinstance(state, Stateful):
            state = state.state_dict()
        if not isinstance(state, Mapping):
            raise TypeError("with a group, the state must be a module or a dict")
        state = {k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state.items()}
        return _SnapshotPlanner(state, self.is_first, self._buffers)

    def save(
        self, planner: dcp.SavePlanner, url: str, options: SaveOptions, storage_options: Any
    ) -> None:
        writer = StorageWriter(url, storage_options=storage_options)
        writer._save_options = options
        with self._unwrapping_errors():
            dcp.save({}, storage_writer=writer, planner=planner, process_group=self._group)

    def load(self, state: dict[str, Any], url: str, options: dict[str, Any]) -> None:
        reader = StorageReader(url, **options)
        with self._unwrapping_errors():
            dcp.load(state, storage_reader=reader, process_group=self._group)

    @contextmanager
    def _unwrapping_errors(self) -> Iterator[None]:
        """Raise a rank's own error. torch's wrapper is not even an `Exception`."""
        try:
            yield
        except dcp.CheckpointException as wrapper:
            failures = wrapper.failures
            error, _ = failures.get(distributed.get_rank(self._group), failures[min(failures)])
            raise error from None


class _SnapshotPlanner(dcp.DefaultSavePlanner):
    """Plans a rank's writes and copies their data at once, so that the save needs no live state."""

    def __init__(
        self, state: dict[str, Any], is_coordinator: bool, buffers: dict[object, torch.Tensor]
    ) -> None:
        super().__init__()
        super().set_up_planner(state, is_coordinator=is_coordinator)
        dtensor.check_checkpoint_chunks(self.state_dict)
        self._local_plan = super().create_local_plan()
        self._data: dict[object, Any] = {}
        for item in self._local_plan.items:
            data = super().resolve_data(item)
            if isinstance(data, torch.Tensor):
                data = _copy(data.detach(), buffers.pop(item.index, None))
            self._data[item.index] = data
        buffers.clear()
        buffers.update((k, v) for k, v in self._data.items() if isinstance(v, torch.Tensor))
        self.state_dict = {}

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        return self._local_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        return self._data[write_item.index]


def _copy(tensor: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
        buffer = torch.empty(
            tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
        )
    return buffer.copy_(tensor)
