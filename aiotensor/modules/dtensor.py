"""Finds the shard of a `DTensor` that this rank holds, without any collective.

Every function also accepts an ordinary tensor, and treats it as held whole by this rank. In error
messages, `name` is the name of the tensor.
"""

import operator
import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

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
    means the whole stored tensor, both as `selected` and as the result. Raises `ValueError` unless
    the shard is known to be exactly one slice.
    """
    if not is_dtensor(tensor):
        return selected
    ranges = _shard_ranges(name, tensor)
    if selected is None:
        return ranges
    return tuple(outer[_as_slice(inner)] for outer, inner in zip(selected, ranges, strict=True))


def _shard_ranges(name: str, tensor: Any) -> Ranges:
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    mesh, placements = tensor.device_mesh, tensor.placements
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(f"this rank is not in the mesh of {name!r}")
    splits: list[list[_Split]] = [[] for _ in tensor.shape]
    for axis in _sharding_order(tensor):
        placement = placements[axis]
        if isinstance(placement, Shard | _StridedShard):
            splits[placement.dim].append(_Split(placement, mesh.size(axis), coordinate[axis]))
        elif not placement.is_replicate():
            raise ValueError(f"{name!r} has the placement {placement!r}, which is not a slice")
    ranges = []
    local_shape = local_tensor(tensor).shape
    if len(local_shape) != len(splits):
        raise ValueError(f"this rank's shard of {name!r} has the shape {tuple(local_shape)}")
    for dim, local_length in enumerate(local_shape):
        # torch reads a `_StridedShard` in two ways, which can differ if the split is uneven.
        # `distribute_tensor` splits from left to right. FSDP2 and `redistribute` take the
        # placement for an ordinary shard that is split later than its position says.
        readings = [splits[dim], _as_ordinary_shards(splits[dim])]
        found = (_indices(tensor.shape, dim, each) for each in readings if each is not None)
        fitting = {each for each in found if each is not None and len(each) == local_length}
        if len(fitting) == 1 and isinstance(indices := fitting.pop(), range):
            ranges.append(indices)
            continue
        raise ValueError(
            f"this rank's shard of {name!r} is not one certain slice of dimension {dim}, given "
            f"its shape and the placements {placements!r}; shard it evenly, or use Shard placements"
        )
    return tuple(ranges)


class _Split(NamedTuple):
    """One mesh axis that shards a dimension into `parts`, of which this rank holds `part`."""

    placement: Any
    parts: int
    part: int


def _sharding_order(tensor: Any) -> list[int]:
    """Return the mesh axes in the order of splitting, which a newer torch can state itself."""
    entries = getattr(tensor._spec, "shard_order", None) or ()
    stated = [axis for entry in entries for axis in entry.mesh_dims]
    return list(dict.fromkeys([*stated, *range(tensor.device_mesh.ndim)]))


def _as_ordinary_shards(splits: list[_Split]) -> list[_Split] | None:
    """Return the `Shard` splits that strided ones stand for, or None if there are no such splits.

    A `split_factor` is the number of parts that later mesh axes have already made.
    """
    from torch.distributed.tensor import Shard

    if not any(hasattr(split.placement, "split_factor") for split in splits):
        return None
    ordered: list[_Split] = []
    for split in reversed(splits):
        parts_made = list(accumulate((each.parts for each in ordered), operator.mul, initial=1))
        factor = getattr(split.placement, "split_factor", 1)
        if factor not in parts_made:
            return None
        ordinary = split._replace(placement=Shard(split.placement.dim))
        ordered.insert(parts_made.index(factor), ordinary)
    return ordered


def _indices(shape: torch.Size, dim: int, splits: list[_Split]) -> Sequence[int] | None:
    """Have torch split the indices of one dimension, and return those that this rank gets.

    They are a `range` if they can be. None means that torch cannot make such a split.
    """
    from torch.distributed.tensor import Shard

    indices: Sequence[int] = range(shape[dim])
    along_dim = [-1 if axis == dim else 1 for axis in range(len(shape))]
    for placement, parts, part in splits:
        # The sizes of a `Shard`'s parts say where they are, so its indices need no memory.
        is_ordinary = type(placement) is Shard
        positions = torch.arange(len(indices), device="meta" if is_ordinary else "cpu")
        try:
            shards, _ = placement._split_tensor(
                positions.view(along_dim), parts, with_padding=False, contiguous=False
            )
        except AssertionError:  # an older torch, given an uneven strided split
            return None
        if is_ordinary:
            start = sum(shard.numel() for shard in shards[:part])
            indices = indices[start : start + shards[part].numel()]
        else:
            indices = tuple(indices[position] for position in shards[part].flatten().tolist())
    return indices if isinstance(indices, range) else _as_range_if_possible(indices)


def _as_range_if_possible(indices: Sequence[int]) -> Sequence[int]:
    if not indices:
        return range(0)
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    evenly_spaced = range(indices[0], indices[-1] + 1, step)
    return evenly_spaced if step > 0 and tuple(evenly_spaced) == indices else indices


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def take_local_shard(name: str, tensor: Any, whole: torch.Tensor) -> torch.Tensor:
    """Return the slice of `whole` that corresponds to this rank's shard of `tensor`."""
    ranges = local_ranges(name, tensor)
    return whole if ranges is None else whole[tuple(map(_as_slice, ranges))]


def check_checkpoint_chunks(state: Mapping[str, Any]) -> None:
    """Raise `ValueError` if `torch.distributed.checkpoint` would misplace a shard of `state`.

    It describes a shard by a corner and a shape, even if the shard's indices are not consecutive.
    """
    for name, tensor in state.items():
        if not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is None:
            continue
        if hasattr(local_tensor(tensor), "__create_chunk_list__"):  # it knows its own chunks
            continue
        [chunk] = tensor.__create_chunk_list__()
        described = tuple(
            range(start, start + length)
            for start, length in zip(chunk.offsets, chunk.sizes, strict=True)
        )
        if described != _shard_ranges(name, tensor):
            raise ValueError(
                f"torch.distributed.checkpoint misplaces this rank's shard of {name!r}, which has "
                f"the placements {tensor.placements!r}; redistribute it to Shard placements first"
            )


def mesh_device_type(tensor: Any) -> str | None:
    """Return the type of device, such as "cuda", to which torch moves a `DTensor`'s new shard."""
    return str(tensor.device_mesh.device_type) if is_dtensor(tensor) else None


def distribute_like(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Wrap the shard `local` in a `DTensor` with the mesh, placements and shape of `tensor`."""
    if not is_dtensor(tensor):
        return local
    wrapped: torch.Tensor = type(tensor).from_local(
        local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
    return wrapped
