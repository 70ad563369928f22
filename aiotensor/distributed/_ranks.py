"""The collectives of one `distributed.load`, arranged so that a failure on one rank stops all.

Every step starts with a vote: an all-reduce that tells whether any rank has failed. A rank that
fails, at whatever point, only has to vote once more, in `exchange_errors`. That vote meets the
first vote of the other ranks' next step, so all ranks leave together and the group stays usable.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from aiotensor.core import errors
from aiotensor.core.errors import AiotensorError, TransportError
from aiotensor.tensors import cuda, ops
from aiotensor.tensors.options import CudaContext

_COLLECTIVE_FAILED = "a collective failed: another rank has died or timed out"


class OtherRankFailedError(Exception):
    """Stops this rank because another has failed.

    The caller never sees it: `distributed.load` raises the other rank's error instead.
    """


class Ranks:
    """This rank's view of a process group, for one call.

    Every method blocks. Create the object and call its methods on one thread, in the same order on
    every rank. Ranks are numbered within the group.
    """

    def __init__(self, group: Any, cuda_context: CudaContext) -> None:
        if not distributed.is_initialized():
            raise ValueError(
                "call torch.distributed.init_process_group first, or use aiotensor.load"
            )
        self._group: Any = group or distributed.group.WORLD
        self.rank = distributed.get_rank(self._group)
        if self.rank < 0:
            raise ValueError("this rank is not in the group")
        self.world_size = distributed.get_world_size(self._group)
        self._device = _collective_device(self._group, cuda_context)
        self._stream = None
        if self._device.type == "cuda":
            # The thread ends with the call, so both stay selected. torch's object collectives use
            # the current device. On the default stream, each would wait for the caller's kernels.
            cuda.calls.set_device(self._device.index)
            self._stream = cuda.calls.new_stream(self._device.index)
            cuda.calls.set_stream(self._stream)
        self._any_rank_failed = False
        """True once a vote has reported a failure. No rank votes after that."""
        self._is_broken = False
        """True once a collective has itself failed, after which the group cannot be used."""

    def all_gather(self, value: object) -> list[Any]:
        """Return the `value` of every rank, in rank order."""
        with self._translate_collective_errors():
            self._begin_step()
            return self._all_gather(value)

    def broadcast(self, buffer: memoryview, sender: int) -> None:
        """Fill every rank's `buffer` from the buffer of the rank `sender`."""
        # The GPU may be full. That must show before the vote, while the others can still be told.
        on_host = ops.from_buffer(buffer)
        tensor = self._to_device(on_host, with_values=sender == self.rank)
        with self._translate_collective_errors():
            self._begin_step()
            global_sender = distributed.get_global_rank(self._group, sender)
            distributed.broadcast(tensor, global_sender, self._group)
            if tensor is not on_host and sender != self.rank:
                on_host.copy_(tensor)

    def exchange_errors(self, error: BaseException | None) -> Exception | None:
        """Take the last step, in which the ranks exchange their errors. Every rank must call it.

        `error` is what this rank raised, if anything. Returns an error to raise if the group is
        broken, or if only other ranks failed. Returns None if this rank's own outcome stands.
        """
        if self._is_broken:
            return TransportError(_COLLECTIVE_FAILED)
        failed_here = error is not None and not isinstance(error, OtherRankFailedError)
        with self._translate_collective_errors():
            self._vote(failed_here)
            if not self._any_rank_failed:
                return None
            report = (type(error).__name__, _safe_message(error)) if failed_here else None
            reports = self._all_gather(report)
        if failed_here:
            return None
        first_failed = next(rank for rank, report in enumerate(reports) if report)
        class_name, message = reports[first_failed]
        global_rank = distributed.get_global_rank(self._group, first_failed)
        return _error_class(class_name)(f"rank {global_rank} raised {class_name}: {message}")

    def _to_device(self, on_host: torch.Tensor, *, with_values: bool) -> torch.Tensor:
        """Return a tensor like `on_host` that the group can send."""
        if self._device.type == "cpu":
            return on_host
        if self._stream is None:
            tensor = torch.empty_like(on_host, device=self._device)
        else:
            tensor = cuda.calls.empty(tuple(on_host.shape), on_host.dtype, self._stream)
        return tensor.copy_(on_host) if with_values else tensor

    @contextmanager
    def _translate_collective_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._is_broken = True
            raise TransportError(_COLLECTIVE_FAILED) from error

    def _begin_step(self) -> None:
        if not self._is_broken:
            self._vote(has_failed=False)
        if self._any_rank_failed or self._is_broken:
            raise OtherRankFailedError

    def _vote(self, has_failed: bool) -> None:
        if not self._any_rank_failed:
            vote = torch.tensor([int(has_failed)], device="cpu")
            failures = self._to_device(vote, with_values=True)
            distributed.all_reduce(failures, group=self._group)
            self._any_rank_failed = bool(failures.item())

    def _all_gather(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value, group=self._group)
        return values


def _collective_device(group: Any, cuda_context: CudaContext) -> torch.device:
    """Return the device of the tensors that the group can send: the CPU, if it has a choice."""
    # The configuration is like "cpu:gloo,cuda:nccl". `get_backend` would not do: it says
    # "undefined" for a group that was created without naming a backend.
    config = distributed.get_backend_config(group)
    device_types = [pair.partition(":")[0] for pair in config.split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    # `init_process_group(device_id=...)` binds the group to a device without selecting it.
    if bound := group.bound_device_id:
        return torch.device(bound)
    if "cuda" in device_types:
        return torch.device("cuda", cuda_context.device)
    return torch.device(device_types[0])


def _safe_message(error: BaseException | None) -> str:
    """Return the text to send to other ranks. The text of other error classes may hold secrets."""
    if isinstance(error, AiotensorError | ValueError | TypeError):
        return str(error)
    return "see its log"


def _error_class(name: str) -> type[Exception]:
    """Return the class to raise here when another rank has raised the class called `name`."""
    known: dict[str, type[Exception]] = {"ValueError": ValueError, "TypeError": TypeError}
    for class_name, value in vars(errors).items():
        if isinstance(value, type) and issubclass(value, AiotensorError):
            known[class_name] = value
    return known.get(name, TransportError)
