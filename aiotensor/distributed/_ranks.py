"""The collectives of one call. All of them block, and are made from one thread, in order.

Each step starts with a vote on whether any rank has failed. So a rank that fails, wherever it
is, has only to vote once more: that meets the others' next step, and all leave it together.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from aiotensor.core import errors
from aiotensor.core.errors import AiotensorError, TransportError
from aiotensor.tensors import ops
from aiotensor.tensors.options import CudaContext


class OtherRankFailedError(Exception):
    """Replaced by that rank's own error before it reaches the caller."""


class Ranks:
    def __init__(self, group: Any, cuda_context: CudaContext) -> None:
        if not distributed.is_initialized():
            raise ValueError(
                "call torch.distributed.init_process_group first, or use aiotensor.load"
            )
        self._group: Any = group or distributed.group.WORLD
        self.own = distributed.get_rank(self._group)
        if self.own < 0:
            raise ValueError("this rank is not in the group")
        self.count = distributed.get_world_size(self._group)
        backend = str(distributed.get_backend(self._group))
        needs_gpu = "nccl" in backend and "gloo" not in backend
        self._device = (
            torch.device("cuda", cuda_context.device) if needs_gpu else torch.device("cpu")
        )
        if needs_gpu:
            torch.cuda.set_device(self._device)
        self._has_failure = self._is_broken = False

    @contextmanager
    def _collectively(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._is_broken = True
            raise TransportError(
                "a collective failed: another rank has died or timed out"
            ) from error

    def _vote(self, has_failed: bool) -> None:
        if not self._has_failure:
            flag = torch.tensor([int(has_failed)], device=self._device)
            distributed.all_reduce(flag, group=self._group)
            self._has_failure = bool(flag.item())

    def _begin_step(self) -> None:
        if not self._is_broken:
            self._vote(False)
        if self._has_failure or self._is_broken:
            raise OtherRankFailedError

    def _gathered(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: object) -> list[Any]:
        with self._collectively():
            self._begin_step()
            return self._gathered(value)

    def share(self, buffer: memoryview, owner: int) -> None:
        """Fill every rank's buffer from the owner's."""
        with self._collectively():
            self._begin_step()
            on_host = ops.over(buffer)
            sent = (
                on_host
                if self._device.type == "cpu"
                else torch.empty_like(on_host, device=self._device)
            )
            if owner == self.own and sent is not on_host:
                sent.copy_(on_host)
            distributed.broadcast(
                sent, distributed.get_global_rank(self._group, owner), self._group
            )
            if owner != self.own and sent is not on_host:
                on_host.copy_(sent)

    def conclude(self, error: BaseException | None) -> Exception | None:
        """The last step. Gives the error to raise in the place of this rank's outcome, if any."""
        if self._is_broken:
            return TransportError("a collective failed: another rank has died or timed out")
        is_own = error is not None and not isinstance(error, OtherRankFailedError)
        with self._collectively():
            self._vote(is_own)
            if not self._has_failure:
                return None
            reports = self._gathered((type(error).__name__, _words(error)) if is_own else None)
        if is_own:
            return None
        rank, (kind, words) = next(pair for pair in enumerate(reports) if pair[1])
        rank = distributed.get_global_rank(self._group, rank)
        known = {"ValueError": ValueError, "TypeError": TypeError} | {
            name: one
            for name, one in vars(errors).items()
            if isinstance(one, type) and issubclass(one, AiotensorError)
        }
        made: Exception = known.get(kind, TransportError)(f"rank {rank} raised {kind}: {words}")
        return made


def _words(error: BaseException | None) -> str:
    """Other errors' texts have not been cleared of secrets."""
    return (
        str(error) if isinstance(error, AiotensorError | ValueError | TypeError) else "see its log"
    )
