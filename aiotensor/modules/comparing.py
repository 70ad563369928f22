"""Comparing a live module with a checkpoint."""

from functools import partial

import torch

from aiotensor.modules import sharding
from aiotensor.modules.filling import ModuleRequest
from aiotensor.modules.matching import Match, Pair, raise_any
from aiotensor.pipeline import places, tensors
from aiotensor.pipeline.delivery import Delivery


class Comparison(ModuleRequest):
    def __init__(self, delivery: Delivery, matched: Match) -> None:
        super().__init__(delivery, matched, strict=True)
        raise_any(
            f"{p.name!r} is on the meta device" for p in matched.pairs if p.slot.tensor.is_meta
        )
        self._places = places.Places(delivery.caller)
        self._different: set[Pair] = set()
        for pair in matched.pairs:
            self._want_apart(pair, places.HOST, pair.dtype)

    def _receive(self, pair: Pair, tensor: torch.Tensor) -> None:
        live = sharding.local_part(pair.slot.tensor).detach()
        self._places.of(live).run(partial(self._compare, pair, live, tensor.to(live.dtype)))

    def _compare(self, pair: Pair, live: torch.Tensor, stored: torch.Tensor) -> None:
        if not tensors.equal(live, stored):
            self._different.add(pair)

    def conclude(self) -> tuple[list[str], list[str]]:
        """The names that were compared, and those that were not."""
        matched = self.matched
        raise_any(f"{p.name!r} has other values" for p in matched.pairs if p in self._different)
        return [n for n in matched.loaded if n not in matched.extra_state], [
            *matched.extra_state,
            *matched.left_meta,
        ]
