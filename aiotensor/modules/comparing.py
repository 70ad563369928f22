"""Compares the tensors of a module with those of a checkpoint, for `verify(module=...)`."""

from functools import partial

import torch

from aiotensor.modules import dtensor
from aiotensor.modules.filling import ModuleRequest
from aiotensor.modules.matching import ModuleMatch, TensorPair, raise_mismatches
from aiotensor.tensors import devices, ops
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import TensorOptions


class CompareRequest(ModuleRequest):
    """A read request that compares each stored tensor with the module's, bit for bit.

    Each stored tensor is read to the CPU, cast to the module's dtype, compared and dropped.
    """

    def __init__(self, tensor_options: TensorOptions, matched: ModuleMatch) -> None:
        super().__init__(tensor_options, matched, strict=True)
        raise_mismatches(
            f"{pair.name!r} is on the meta device"
            for pair in matched.pairs
            if pair.slot.tensor.is_meta
        )
        self._devices = devices.DeviceCache(tensor_options.cuda_context)
        self._different: set[TensorPair] = set()
        for pair in matched.pairs:
            self._read_into_new_tensor(pair, devices.HOST, pair.module_dtype)

    @single_threaded()
    def _on_loaded(self, pair: TensorPair, tensor: torch.Tensor) -> None:
        live = dtensor.local_tensor(pair.slot.tensor).detach()
        device = self._devices.device_of(live)
        device.run_copies(partial(self._compare, pair, live, tensor.to(live.dtype)))

    def _compare(self, pair: TensorPair, live: torch.Tensor, stored: torch.Tensor) -> None:
        if not ops.bitwise_equal(live, stored):
            self._different.add(pair)

    def report(self) -> tuple[list[str], list[str]]:
        """Return the names that were compared and the names that were not, after the transfer.

        Raises `MismatchError` if any tensor differs. Extra state is not compared.
        """
        matched = self.matched
        raise_mismatches(
            f"{pair.name!r} has other values" for pair in matched.pairs if pair in self._different
        )
        compared = [name for name in matched.loaded if name not in matched.extra_state]
        return compared, [*matched.extra_state, *matched.still_meta]
