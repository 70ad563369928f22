"""The distributed calls with GPU tensors. Each test runs on simulated and on real GPUs.

Rank 0 has the last GPU. A simulated group is a gloo group that says it is NCCL's, and that refuses
the tensors which NCCL would. On a machine with one real GPU, an NCCL group has only one rank, and
the two ranks of a gloo group share the GPU.
"""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import aiotensor
from aiotensor.tensors import cuda
from harness.ranks import run_ranks
from tests.support.compare import assert_same
from tests.support.gpus import KINDS, start_gpus
from tests.support.samples import MIB, blocks, flipped, model, noise

pytestmark = pytest.mark.parametrize("kind", KINDS)

GROUPS = {
    "default backend": {"backend": None},
    "device_id": {"backend": "nccl", "binds_gpu": True},
    "gloo": {"backend": "gloo"},
}


def run_on_gpus(kind, group, work, *args):
    """Call `work(gpus, gpu, *args)` on each rank, and assert that it used only its own GPU."""
    if kind == "simulated":
        outcomes = run_ranks(2, start_rank, kind, group, work, args)
    else:
        gpu_count = torch.cuda.device_count()
        count = 2 if group == "gloo" else min(2, gpu_count)
        options = GROUPS[group] | {"first_gpu": gpu_count - 1}
        outcomes = run_ranks(count, start_rank, kind, group, work, args, **options)
    assert set(outcomes) == {"done"}


def start_rank(rank, kind, group, work, args):
    monkeypatch = pytest.MonkeyPatch()
    gpus = start_gpus(kind, monkeypatch)
    gpu = (gpus.last - rank) % (gpus.last + 1)
    if kind == "simulated":
        simulate_group(group, gpu, monkeypatch)
    work(gpus, gpu, *args)
    assert gpus.used() == {gpu}, gpus.used()
    return "done"


def simulate_group(group, gpu, monkeypatch):
    if group == "device_id":
        distributed.group.WORLD.bound_device_id = torch.device("cuda", gpu)
    else:
        cuda.calls.set_device(gpu)
    if group == "gloo":
        return

    def checked(collective, takes_tensor):
        def call(*args, **kwargs):
            # An object collective puts its own tensors on the current device.
            device = cuda.calls.index_of(args[0]) if takes_tensor else cuda.calls.current_device()
            assert device == gpu, f"{collective.__name__} on device {device}"
            return collective(*args, **kwargs)

        return call

    backend = GROUPS[group]["backend"] or "undefined"
    monkeypatch.setattr(distributed, "get_backend", lambda group=None: backend)
    monkeypatch.setattr(distributed, "get_backend_config", lambda group=None: "cuda:nccl")
    for name in ("all_reduce", "broadcast", "all_gather_object"):
        collective = checked(getattr(distributed, name), name != "all_gather_object")
        monkeypatch.setattr(distributed, name, collective)


def large_state():
    return model() | blocks(3, 5 * MIB)


def fail_then_load(gpus, gpu, path, damaged):
    with pytest.raises(aiotensor.IntegrityError):
        aiotensor.sync.distributed.load(damaged, device=f"cuda:{gpu}")
    loaded = aiotensor.sync.distributed.load(path, device=f"cuda:{gpu}")
    assert {cuda.calls.index_of(tensor) for tensor in loaded.values()} == {gpu}
    with cuda.calls.device(gpu):
        assert_same({name: gpus.peek(tensor) for name, tensor in loaded.items()}, large_state())


@pytest.mark.parametrize("group", GROUPS)
def test_a_shared_load_uses_only_the_ranks_own_gpu(kind, group, path):
    aiotensor.sync.save(large_state(), path)
    damaged = path.with_name("damaged.aiot")
    damaged.write_bytes(flipped(path.read_bytes(), 20 * MIB))
    run_on_gpus(kind, group, fail_then_load, path, damaged)


def run_out_of_memory_then_load(gpus, gpu, path):
    empty = cuda.calls.empty

    def only_small(shape, dtype, stream):
        if distributed.get_rank() == 0 and shape[0] > MIB:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return empty(shape, dtype, stream)

    expected = torch.OutOfMemoryError if distributed.get_rank() == 0 else aiotensor.TransportError
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cuda.calls, "empty", only_small)
        with pytest.raises(expected, match=r"out of memory|rank 0 raised OutOfMemoryError"):
            aiotensor.sync.distributed.load(path)
    assert_same(aiotensor.sync.distributed.load(path), large_state())


def test_a_rank_without_memory_for_a_broadcast_leaves_the_group_usable(kind, path):
    aiotensor.sync.save(large_state(), path)
    run_on_gpus(kind, "default backend", run_out_of_memory_then_load, path)


def weight(seed):
    return noise((1000, 600), torch.float32, seed)


def own_rows(whole):
    return whole.chunk(distributed.get_world_size())[distributed.get_rank()]


def sharded(local):
    mesh = DeviceMesh.from_group(distributed.group.WORLD, "cuda")
    return DTensor.from_local(local, mesh, [Shard(0)])


def assert_holds(gpus, gpu, tensor, whole):
    local = tensor.detach().to_local()
    assert cuda.calls.index_of(local) == gpu, "the shard is on another device"
    assert_same(gpus.peek(local), own_rows(whole))


def fill_meta_shards(gpus, gpu, path):
    for options in ({}, {"atomic": True}, {"transform": lambda _, t: t}, {"device": "cuda"}):
        module = nn.Module()
        module.weight = nn.Parameter(sharded(own_rows(weight(1)).to("meta")))
        aiotensor.sync.load_into(module, path, **options)
        assert_holds(gpus, gpu, module.weight, weight(1))
        aiotensor.sync.verify(path, module=module)


def test_meta_shards_go_to_the_ranks_own_gpu(kind, path):
    aiotensor.sync.save({"weight": weight(1)}, path)
    run_on_gpus(kind, "default backend", fill_meta_shards, path)


def save_and_load_shards(gpus, gpu, path):
    values = own_rows(weight(1)).cuda()
    local = own_rows(weight(2)).cuda()
    state = {"weight": sharded(local)}
    gpus.later(lambda: local.data.copy_(values))
    dcp.save(state, storage_writer=aiotensor.distributed.StorageWriter(path))
    gpus.later(local.data.zero_)
    dcp.load(state, storage_reader=aiotensor.distributed.StorageReader(path))
    assert_holds(gpus, gpu, state["weight"], weight(1))
    cuda.calls.current_stream(gpu).synchronize()
    assert_holds(gpus, gpu, state["weight"], weight(1))


def test_a_distributed_checkpoint_follows_the_callers_kernels(kind, path):
    run_on_gpus(kind, "default backend", save_and_load_shards, path)
    assert_same(aiotensor.sync.load(path), {"weight": weight(1)})
