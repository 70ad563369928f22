"""Every `DTensor` placement gets the indices that torch gives it, or is refused.

No collective is needed, so one process plays each rank in turn, on torch's fake process group.
"""

import itertools
import math
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import aiotensor
from aiotensor.modules import dtensor
from harness.ranks import run_ranks

needs_local_distribution = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="older torch cannot distribute every strided shard"
)


def strided(split_factor, dim=0):
    return _StridedShard(dim, split_factor=split_factor)


@contextmanager
def mesh_of_rank(rank, shape):
    count = math.prod(shape)
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    try:
        # The names differ by rank, or torch's caches would give every rank the first one's mesh.
        names = tuple(f"{rank}.{axis}" for axis in range(len(shape)))
        yield init_device_mesh("cpu", shape, mesh_dim_names=names)
    finally:
        distributed.destroy_process_group()


def in_own_process(work, *args):
    """torch caches what it knows of meshes, which must not reach the other tests."""
    [outcome] = run_ranks(1, leave_group_and_call, work, args)
    return outcome


def leave_group_and_call(rank, work, args):
    distributed.destroy_process_group()
    return work(*args)


def numbered(rows, columns=3):
    return torch.arange(float(rows * columns)).view(rows, columns)


def module_with(tensor):
    module = nn.Module()
    module.weight = nn.Parameter(tensor)
    return module


def compare_all_placements():
    choices = [Replicate(), Shard(0), Shard(1), strided(2), strided(4)]
    right, refused = set(), set()
    for rank in range(8):
        with mesh_of_rank(rank, (2, 2, 2)) as mesh:
            for case in itertools.product((3, 13, 16), itertools.product(choices, repeat=3)):
                whole = numbered(case[0])
                tensor = distribute_tensor(whole, mesh, case[1], src_data_rank=None)
                try:
                    local = dtensor.take_local_shard("w", tensor, whole)
                except ValueError:
                    refused.add(repr(case))
                else:
                    assert torch.equal(local, tensor._local_tensor), (rank, case)
                    right.add(repr(case))
    return right - refused, refused


@needs_local_distribution
def test_no_placement_gets_other_rows_than_torch_gives_it():
    right, refused = in_own_process(compare_all_placements)
    assert all("Strided" in case for case in refused), refused
    for placements in [(strided(2), strided(2), Shard(0)), (strided(4), strided(2), Shard(0))]:
        assert repr((16, placements)) in right
    assert repr((13, (Replicate(), strided(2), Shard(0)))) in right
    assert repr((16, (strided(2), Replicate(), Replicate()))) in refused


def fill_two_strided_shards(path):
    placements = [strided(4), strided(2), Shard(0)]
    whole = numbered(32)[1::2]
    for rank in range(8):
        with mesh_of_rank(rank, (2, 2, 2)) as mesh:
            # These placements split from right to left, which reverses the rank's three bits.
            expected = whole.chunk(8)[int(f"{rank:03b}"[::-1], 2)]
            for device, transform in itertools.product(["cpu", "meta"], [None, lambda _, t: t]):
                local = torch.zeros(2, 3, device=device)
                module = module_with(DTensor.from_local(local, mesh, placements))
                options = {"slices": {"weight": slice(1, None, 2)}, "transform": transform}
                aiotensor.sync.load_into(module, path, **options)
                assert torch.equal(module.weight._local_tensor, expected), rank
                aiotensor.sync.verify(path, module=module, **options)
            module.weight._local_tensor.detach().copy_(whole.chunk(8)[rank])
            if not torch.equal(whole.chunk(8)[rank], expected):
                with pytest.raises(aiotensor.MismatchError):
                    aiotensor.sync.verify(path, module=module, **options)
    return "done"


def test_two_strided_shards_load_and_verify(path):
    aiotensor.sync.save({"weight": numbered(32)}, path)
    assert in_own_process(fill_two_strided_shards, path) == "done"


def compare_with_fsdp_over_tensor_parallelism():
    refused = set()
    for rank in range(6):
        with mesh_of_rank(rank, (3, 2)) as mesh:
            data_mesh, tensor_mesh = (mesh[name] for name in mesh.mesh_dim_names)
            for rows in range(1, 26):
                whole = numbered(rows)
                tensor = distribute_tensor(whole, tensor_mesh, [Shard(0)], src_data_rank=None)
                weight = fully_shard(module_with(tensor), mesh=data_mesh).weight
                try:
                    local = dtensor.take_local_shard("w", weight, whole)
                except ValueError:
                    refused.add(rows)
                else:
                    assert torch.equal(local, weight._local_tensor), (rank, rows)
    return refused


@needs_local_distribution
def test_uneven_shards_of_fsdp_over_tensor_parallelism():
    assert in_own_process(compare_with_fsdp_over_tensor_parallelism) == set()


def use_shards_that_are_no_slice(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    for placement, rows in [(strided(2), 4), (Partial(), 8)]:
        local = torch.zeros(rows, 3)
        tensor = DTensor.from_local(local, mesh, [placement], shape=(8, 3), stride=(3, 1))
        with pytest.raises(ValueError, match=r"'weight'.*slice"):
            aiotensor.sync.load_into(module_with(tensor), path)
        with pytest.raises(ValueError, match=r"'weight'.*slice"):
            aiotensor.sync.verify(path, module=module_with(tensor))
        with pytest.raises(dcp.CheckpointException):
            dcp.load({"weight": tensor}, storage_reader=aiotensor.distributed.StorageReader(path))
        with pytest.raises(dcp.CheckpointException):
            dcp.save({"weight": tensor}, storage_writer=aiotensor.distributed.StorageWriter(path))
        assert not local.any()
    # Every second row is a slice, but not one that DCP can describe.
    tensor = DTensor.from_local(torch.zeros(4, 3), mesh, [strided(4)], shape=(8, 3), stride=(3, 1))
    with pytest.raises(dcp.CheckpointException):
        dcp.load({"weight": tensor}, storage_reader=aiotensor.distributed.StorageReader(path))
    aiotensor.sync.load_into(module_with(tensor), path)
    return torch.equal(tensor._local_tensor, numbered(8)[rank::2])


def test_a_shard_that_is_no_slice_is_refused_everywhere(path):
    aiotensor.sync.save({"weight": numbered(8)}, path)
    assert run_ranks(2, use_shards_that_are_no_slice, path) == [True] * 2
    assert torch.equal(aiotensor.sync.load(path)["weight"], numbered(8))
