"""Finds the shard of a `DTensor` that this rank holds, without any collective.

Every function also accepts an ordinary tensor, and treats it as held whole by this rank. In error
messages, `name` is the name of the tensor.
"""

import math
import sys
from typing import Any

import torch

from aiotensor.format.view import Ranges


def is_dtensor(tensor: object) -> bool:
    """Return whether `tensor` is a `DTensor`, without importing `torch.distributed.tensor`."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(tensor: Any) -> torch.Tensor:
    """Return this rank's shard, which shares its memory with `tensor`."""
    local: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return local


def local_ranges(name: str, tensor: Any, selected: Ranges | None = None) -> Ranges | None:
    """Return the indices of the stored tensor that belong in this rank's shard of `tensor`.

    `selected` is the slice of the stored tensor that corresponds to the whole of `tensor`. None
    means the whole stored tensor, both as `selected` and as the result.
    """
    if not is_dtensor(tensor):
        return selected
    ranges = list(selected or map(range, tensor.shape))
    mesh, placements = tensor.device_mesh, tensor.placements
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(f"this rank is not in the mesh of {name!r}")
    # With FSDP2 over tensor parallelism, FSDP splits a shard that a later mesh axis has already
    # split. torch marks such a placement with a `split_factor`, and it has to be applied last.
    axes = sorted(range(mesh.ndim), key=lambda axis: hasattr(placements[axis], "split_factor"))
    for axis in axes:
        placement = placements[axis]
        if placement.is_replicate():
            continue
        dim = _sharded_dim(placement)
        later_shard_count = math.prod(
            mesh.size(later)
            for later in range(axis + 1, mesh.ndim)
            if _sharded_dim(placements[later]) == dim
        )
        split_factor = getattr(placement, "split_factor", None)
        if dim is None or split_factor not in (None, later_shard_count):
            raise ValueError(f"{name!r} has the placement {placement}, which cannot be filled")
        shard_length = -(-len(ranges[dim]) // mesh.size(axis))  # rounded up, like torch.chunk
        start = coordinate[axis] * shard_length
        ranges[dim] = ranges[dim][start : start + shard_length]
    if tuple(map(len, ranges)) != local_tensor(tensor).shape:
        raise ValueError(f"{name!r} is not split as torch.chunk would split it")
    return tuple(ranges)


def _sharded_dim(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def take_local_shard(name: str, tensor: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return the slice of `whole` that corresponds to this rank's shard of `tensor`."""
    ranges = local_ranges(name, tensor)
    return whole if ranges is None else whole[tuple(slice(r.start, r.stop) for r in ranges)]


def distribute_like(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Wrap the shard `local` in a `DTensor` with the mesh, placements and shape of `tensor`."""
    if not is_dtensor(tensor):
        return local
    wrapped: torch.Tensor = type(tensor).from_local(
        local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
    return wrapped
