"""Notices when a checkpoint has different values for tensors that the module ties together."""

from collections import defaultdict

import torch
import xxhash

from aiotensor.core.warnings import list_names, warn
from aiotensor.modules.slots import Slot
from aiotensor.tensors import ops
from aiotensor.tensors.openmp import single_threaded


class TieCheck:
    """Compares the stored values of each tied tensor by hash, so that none has to be kept."""

    def __init__(self) -> None:
        self._hashes: dict[Slot, dict[str, bytes]] = defaultdict(dict)

    @single_threaded()
    def add(self, slot: Slot, name: str, value: torch.Tensor, dtype: torch.dtype) -> None:
        """Record the value of one name, as it would be in a tensor of `dtype`."""
        copy = ops.empty_on_host(tuple(value.shape), dtype)
        ops.copy(copy, value.detach())
        data = ops.memory_of(copy, 0, copy.nbytes) if copy.nbytes else b""
        self._hashes[slot][name] = xxhash.xxh3_128_digest(data)

    def warn_of_differences(self) -> None:
        lost, winners = [], []
        for slot, hashes in self._hashes.items():
            *earlier, last = (name for name in slot.names if name in hashes)
            if different := [name for name in earlier if hashes[name] != hashes[last]]:
                lost += different
                winners.append(last)
        if lost:
            warn(
                f"the module ties {list_names(lost)} to {list_names(winners)}, but the checkpoint "
                f"has different values for them, and those of {list_names(lost)} were dropped; "
                "untie the module's tensors, or choose one name with select="
            )
