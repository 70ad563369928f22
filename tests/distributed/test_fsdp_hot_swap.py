"""`load_into` and `verify` on an FSDP2 module that has run, and so has unsharded parameters."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import aiotensor
from harness.ranks import run_ranks

DEVICES = [
    pytest.param(
        "cpu",
        marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU to run"),
    ),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def network(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3))
    module[2].weight = module[1].weight
    return module


def swap(rank, folder, device):
    module, inputs = network(0), torch.ones(1, 5, device=device)
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    fully_shard(module[0], mesh=mesh)
    fully_shard(module, mesh=mesh, reshard_after_forward=False)

    @torch.no_grad()
    def assert_computes(reference):
        torch.testing.assert_close(module(inputs), reference.to(device)(inputs))
        assert not isinstance(module[1].weight, DTensor)

    class ForwardBeforeTheCommit:
        def __enter__(self):
            # Inspecting the module must not have freed what a running forward would be using.
            assert not isinstance(module[1].weight, DTensor)
            assert_computes(network(2))

        def __exit__(self, *_):
            pass

    assert_computes(network(0))
    for seed, options in [
        (1, {}),
        (2, {"atomic": True}),
        (1, {"atomic": True, "lock": ForwardBeforeTheCommit()}),
    ]:
        aiotensor.sync.load_into(module, folder / f"{seed}.aiot", **options)
        assert_computes(network(seed))
    aiotensor.sync.verify(folder / "1.aiot", module=module)
    with pytest.raises(aiotensor.MismatchError):
        aiotensor.sync.verify(folder / "2.aiot", module=module)
    # The root manages the parameters of this submodule.
    aiotensor.sync.load_into(module[3], folder / "last.aiot")
    mixed = network(1)
    mixed[3] = network(2)[3]
    assert_computes(mixed)
    for seed, options in [(2, {}), (1, {"atomic": True})]:
        with torch.inference_mode():
            prefetch = module[0].unshard(async_op=True)  # gathers the old weights
        aiotensor.sync.load_into(module, folder / f"{seed}.aiot", **options)
        prefetch.wait()
        assert_computes(network(seed))
    return "done"


@pytest.mark.parametrize("device", DEVICES)
def test_the_next_forward_uses_the_new_weights(tmp_path, device):
    for seed in (1, 2):
        aiotensor.sync.save(network(seed), tmp_path / f"{seed}.aiot")
    aiotensor.sync.save(network(2)[3], tmp_path / "last.aiot")
    count, options = 2, {}
    if device == "cuda":
        gpu_count = torch.cuda.device_count()
        count, options = min(2, gpu_count), {"backend": None, "first_gpu": gpu_count - 1}
    assert run_ranks(count, swap, tmp_path, device, **options) == ["done"] * count
