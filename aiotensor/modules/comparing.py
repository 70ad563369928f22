"""Comparing a live module with a checkpoint."""

from functools import partial

import torch

from aiotensor.modules import dtensor
from aiotensor.modules.filling import ModuleRequest
from aiotensor.modules.matching import Match, Pair, raise_any
from aiotensor.tensors import devices, ops
from aiotensor.tensors.options import TensorOptions


class Comparison(ModuleRequest):
    def __init__(self, tensor_options: TensorOptions, matched: Match) -> None:
        super().__init__(tensor_options, matched, strict=True)
        raise_any(
            f"{p.name!r} is on the meta device" for p in matched.pairs if p.slot.tensor.is_meta
        )
        self._devices = devices.DeviceCache(tensor_options.cuda_context)
        self._different: set[Pair] = set()
        for pair in matched.pairs:
            self._want_apart(pair, devices.HOST, pair.dtype)

    def _receive(self, pair: Pair, tensor: torch.Tensor) -> None:
        live = dtensor.local_part(pair.slot.tensor).detach()
        self._devices.of(live).run(partial(self._compare, pair, live, tensor.to(live.dtype)))

    def _compare(self, pair: Pair, live: torch.Tensor, stored: torch.Tensor) -> None:
        if not ops.equal(live, stored):
            self._different.add(pair)

    def conclude(self) -> tuple[list[str], list[str]]:
        """The names that were compared, and those that were not."""
        matched = self.matched
        raise_any(f"{p.name!r} has other values" for p in matched.pairs if p in self._different)
        return [n for n in matched.loaded if n not in matched.extra_state], [
            *matched.extra_state,
            *matched.left_meta,
        ]
