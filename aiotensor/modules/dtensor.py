"""The part of a `DTensor` that this rank holds."""

import sys
from typing import Any

import torch

from aiotensor.format.view import Ranges


def is_distributed(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.detach().to_local() if is_distributed(tensor) else tensor
    return local


def local_ranges(name: str, tensor: Any, taken: Ranges | None = None) -> Ranges | None:
    """This rank's share of `taken`, which has the tensor's whole shape."""
    if not is_distributed(tensor):
        return taken
    ranges = list(taken or map(range, tensor.shape))
    mesh, placements = tensor.device_mesh, tensor.placements
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(f"this rank is not in the mesh of {name!r}")
    # FSDP2 over tensor parallelism splits what a later mesh dimension has already split.
    for axis in sorted(range(mesh.ndim), key=lambda a: hasattr(placements[a], "split_factor")):
        placement = placements[axis]
        if placement.is_replicate():
            continue
        later = [
            mesh.size(a)
            for a in range(axis + 1, mesh.ndim)
            if _dim(placements[a]) == _dim(placement)
        ]
        factor = getattr(placement, "split_factor", None)
        if _dim(placement) is None or factor not in (None, torch.Size(later).numel()):
            raise ValueError(f"{name!r} has the placement {placement}, which cannot be filled")
        step = -(-len(ranges[placement.dim]) // mesh.size(axis))
        ranges[placement.dim] = ranges[placement.dim][coordinate[axis] * step :][:step]
    if tuple(map(len, ranges)) != local_part(tensor).shape:
        raise ValueError(f"{name!r} is not split as torch.chunk would split it")
    return tuple(ranges)


def _dim(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def share_of(name: str, tensor: Any, whole: torch.Tensor) -> torch.Tensor:
    ranges = local_ranges(name, tensor)
    return whole if ranges is None else whole[tuple(slice(r.start, r.stop) for r in ranges)]


def like(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """`local`, distributed as `tensor` is."""
    if not is_distributed(tensor):
        return local
    spread: torch.Tensor = type(tensor).from_local(
        local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
    return spread
