"""Compares the state of a module with that of a checkpoint, for `verify(module=...)`.

Values are compared by name. The module's load hooks are not run, because they may change it.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from aiotensor.core.warnings import list_names
from aiotensor.modules import dtensor, hooks
from aiotensor.modules.matching import ModuleMatch, TensorPair
from aiotensor.modules.mismatches import raise_mismatches
from aiotensor.modules.request import ModuleRequest
from aiotensor.modules.slots import is_plain_tensor
from aiotensor.tensors import devices, ops
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import TensorOptions


class CompareRequest(ModuleRequest):
    """A read request that compares each stored value with the module's, bit for bit.

    Each stored tensor is read to the CPU, cast to the module's dtype, compared and dropped. Values
    that are not one tensor are compared at the end.
    """

    def __init__(self, tensor_options: TensorOptions, matched: ModuleMatch) -> None:
        found = matched.found
        tensors = matched.stored.tensors
        if paths := [s.path for s in found.submodules if hooks.has_custom_loading(s, tensors)]:
            owner = "the module" if paths[0] == "" else list_names(paths)
            matched.explainer.notes.append(
                f"verify compares by name, and does not run the load hooks of {owner}"
            )
        super().__init__(tensor_options, matched, strict=True)
        pairs = [*matched.overridden, *matched.pairs]
        others = [*matched.other_tensors, *matched.other_values]
        raise_mismatches(map(self._why_no_values, [*(pair.name for pair in pairs), *others]))
        self._different: set[str] = set()
        for pair in pairs:
            self._devices.device_of(dtensor.local_tensor(pair.slot.tensor))  # to wait for its GPU
            self._read_into_new_tensor(pair, devices.HOST, pair.module_dtype)
        self._read_values(matched.other_tensors, matched.other_values)

    def _live_value(self, name: str) -> Any:
        found = self.matched.found
        return found.derived[name] if name in found.derived else found.slots[name].tensor

    def _why_no_values(self, name: str) -> str | None:
        live = self._live_value(name)
        if nn.parameter.is_lazy(live):
            return f"{name!r} is a lazy tensor that has not been initialized"
        is_meta = isinstance(live, torch.Tensor) and live.is_meta
        return f"{name!r} is on the meta device" if is_meta else None

    def _consume_tensor(self, name: str, tensor: torch.Tensor) -> None:
        super()._consume_tensor(name, tensor)
        if name in self._received:
            self._compare_value(name)

    @single_threaded()
    def _on_loaded(self, pair: TensorPair, tensor: torch.Tensor) -> None:
        live = dtensor.local_tensor(pair.slot.tensor).detach()
        device = self._devices.device_of(live)
        compare = partial(self._compare, pair.name, live, tensor.to(live.dtype))
        device.run_copies(compare, after_caller=not device.has_caught_up)

    def _compare(self, name: str, live: torch.Tensor, stored: torch.Tensor) -> None:
        ops.check_storage(name, live)
        if not ops.bitwise_equal(live, stored):
            self._different.add(name)

    def _compare_value(self, name: str) -> None:
        if not _is_same(self._live_value(name), self._take_value(name)):
            self._different.add(name)

    def report(self) -> tuple[list[str], list[str]]:
        """Return the names that were compared and the names that were not, after the transfer.

        Raises `MismatchError` if any value differs. Extra state is not compared.
        """
        matched = self.matched
        for name in list(self._pending_values):
            self._compare_value(name)
        winners = {pair.slot: pair.name for pair in matched.pairs}
        reasons = {
            pair.name: f", because the module ties it to {winners[pair.slot]!r}"
            for pair in matched.overridden
            if winners[pair.slot] not in self._different
        }
        raise_mismatches(
            (
                f"{name!r} has other values{reasons.get(name, '')}"
                for name in matched.loaded
                if name in self._different
            ),
            matched.explainer.notes,
        )
        compared = [name for name in matched.loaded if name not in matched.extra_state]
        return compared, [*matched.extra_state, *matched.still_meta]


def _is_same(live: Any, stored: Any) -> bool:
    """Compare two values of a state dict."""
    if isinstance(live, torch.Tensor) and isinstance(stored, torch.Tensor):
        if is_plain_tensor(stored) and ops.why_unsupported(live) is None:
            return ops.bitwise_equal(live.detach(), stored.to(live.dtype))
        if live.layout != stored.layout or live.is_quantized != stored.is_quantized:
            return False
        if not (is_plain_tensor(live) or is_plain_tensor(stored)):
            return live.shape == stored.shape and _is_same(_parts(live), _parts(stored))
        return False
    if isinstance(live, dict) and isinstance(stored, dict):
        return live.keys() == stored.keys() and all(_is_same(live[k], stored[k]) for k in live)
    if isinstance(live, list | tuple) and isinstance(stored, list | tuple):
        return len(live) == len(stored) and all(map(_is_same, live, stored))
    if isinstance(live, torch.Tensor) or isinstance(stored, torch.Tensor):
        return False
    equal = live == stored
    return bool(equal if isinstance(equal, bool) else equal.all())  # NumPy compares by element


def _parts(tensor: Any) -> object:
    """Take apart a tensor that is not plain. If it cannot be, the result equals nothing else."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, attributes = tensor.__tensor_flatten__()
        return [type(tensor), attributes, {name: getattr(tensor, name) for name in names}]
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    if tensor.layout != torch.strided:
        coo = tensor.detach().to_sparse_coo().coalesce()
        return [coo.indices(), coo.values()]
    return object()
