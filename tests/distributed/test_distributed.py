"""`distributed.load`, sharded modules, and the storage reader and writer, on real processes.

`run_ranks` calls a function in one process per rank, with the rank as its first argument. For each
rank it returns the function's result, or the class name and message of its error. The bytes that
the ranks download are counted at the server.
"""

import argparse
import asyncio
import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import aiotensor
from harness.ranks import run_ranks
from harness.servers import free_ports
from tests.support.compare import assert_same
from tests.support.forge import saved
from tests.support.samples import MIB, blocks, flipped, model, noise

KEY = bytes(range(32))


def large_state():
    return model() | blocks(5, 6 * MIB) | {"none": torch.empty(0), "step": 3}


def load_all(rank, url, options):
    assert_same(aiotensor.sync.distributed.load(url, **options), large_state())
    distributed.barrier()  # hangs if the ranks' collectives are out of step
    return "same"


@pytest.mark.parametrize("options", [{}, {"key": KEY}])
def test_four_ranks_fetch_a_model_once(web, options):
    web.files["/model"] = file = saved(large_state(), **options)
    assert run_ranks(4, load_all, f"{web.url}/model", options) == ["same"] * 4
    assert web.sent_nbytes <= 1.1 * len(file)


def load_with_per_rank_options(rank, url):
    subgroup = [distributed.new_group(ranks) for ranks in ([0], [1, 2])][min(rank, 1)]
    rows = (slice(rank, None, 3),)
    loaded = aiotensor.sync.distributed.load(
        url, select="embed", slices={"embed": rows} if rank else None
    )
    assert_same(loaded["embed"], model()["embed"][rows if rank else ...])
    assert_same(aiotensor.sync.distributed.load(url, group=subgroup), model())
    return "same"


def test_subgroups_ranks_that_differ_and_a_store_without_versions(web):
    torch.save(model(), file := io.BytesIO())
    web.files["/model"], web.handler = file.getvalue(), lambda r: r.serve(headers={"ETag": None})
    assert run_ranks(3, load_with_per_rank_options, f"{web.url}/model") == ["same"] * 3


def load_twice_at_once(rank, path):
    async def load_both():
        first = asyncio.create_task(aiotensor.distributed.load(path))
        await asyncio.sleep(0)
        for group in (None, distributed.group.WORLD):
            with pytest.raises(ValueError, match="another load is using the group"):
                await aiotensor.distributed.load(path, group=group)
        assert_same(await first, model())

    asyncio.run(load_both())
    return "same"


def test_a_group_runs_one_load_at_a_time(path):
    aiotensor.sync.save(model(), path)
    assert run_ranks(2, load_twice_at_once, path) == ["same"] * 2


def load_then_barrier(rank, urls):
    try:
        aiotensor.sync.distributed.load(urls[rank])
    finally:
        distributed.barrier()


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        ("damaged", "IntegrityError", "tensor 'block.3'"),
        ("missing", "NotFoundError", "/missing"),
        ("other", "SourceChangedError", "different versions"),
        ("denied", "AccessError", "403"),
    ],
)
def test_an_error_on_one_rank_is_raised_on_every_rank(web, fault, error, text):
    file = saved(large_state())
    web.files = {"/model": file, "/denied": file, "/other": saved(model())}
    web.files["/damaged"] = flipped(file, 33 * MIB)
    web.handler = lambda r: r.reply(403) if r.path == "/denied" and r.is_data else r.serve()
    urls = [
        f"{web.url}/{fault if rank == 1 or fault == 'damaged' else 'model'}" for rank in range(3)
    ]
    for kind, message in run_ranks(3, load_then_barrier, urls):
        assert kind == error and text in message


def test_two_files_with_one_size_and_version_are_not_mixed(web):
    web.files = {
        f"/{seed}": safetensors.torch.save({"w": noise((MIB,), seed=seed)}) for seed in (0, 1)
    }
    web.handler = lambda request: request.serve(headers={"ETag": '"same"'}, conditional=False)
    outcomes = run_ranks(2, load_then_barrier, [f"{web.url}/0", f"{web.url}/1"])
    assert [kind for kind, _ in outcomes] == ["SourceChangedError"] * 2
    assert (
        run_ranks(2, load_then_barrier, [f"{web.url}/0?Signature={n}" for n in (0, 1)])
        == [None] * 2
    )


def misuse(rank, path):
    """Cancel on one rank, disagree on `mmap`, disagree on `verify`, then run two loads at once."""

    async def outcomes(*loads, cancel=False):
        tasks = list(map(asyncio.create_task, loads))
        await asyncio.sleep(0)
        if cancel:
            tasks[0].cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        return [type(result).__name__ for result in results]

    load = partial(aiotensor.distributed.load, path)
    return [
        asyncio.run(outcomes(load(), cancel=rank == 1)),
        asyncio.run(outcomes(load(mmap=rank == 1))),
        asyncio.run(outcomes(load(verify=rank == 1))),
        asyncio.run(outcomes(load(), load())),
    ]


def test_the_group_stays_in_step_after_an_early_cancel_or_misuse(path):
    aiotensor.sync.save(blocks(2), path)
    rest = [["ValueError"], ["ValueError"], ["dict", "ValueError"]]
    assert run_ranks(2, misuse, path) == [[["TransportError"], *rest], [["CancelledError"], *rest]]


def leave_half_way(rank, url, how):
    async def load():
        def progress(done, total):
            if rank == 1 and done:
                if how == "die":
                    os._exit(1)
                task.cancel()

        task = asyncio.current_task()
        await aiotensor.distributed.load(url, progress=progress)

    asyncio.run(load())


@pytest.mark.parametrize("how", ["die", "cancel"])
def test_the_other_ranks_raise_when_one_dies_or_is_cancelled(path, how):
    aiotensor.sync.save(blocks(20, 4 * MIB), path)
    first, _, third = run_ranks(3, leave_half_way, path, how, timeout=5)
    assert first[0] == third[0] == "TransportError"


def linear_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(1024, 8192), nn.Linear(1024, 4096), nn.Linear(7, 3), nn.Linear(5, 9)
    )


def fill_shards(rank, url, layout):
    with aiotensor.empty_weights() if layout == "rows" else torch.no_grad():
        module = linear_model()
    if layout == "rows":
        fully_shard(module, mesh=init_device_mesh("cpu", (4,)))
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(module[0], mesh["tensor"], ColwiseParallel())
        fully_shard(module[0], mesh=mesh["data"])
        for layer, placements in [(1, [Replicate(), Shard(1)]), (2, [Shard(1), Shard(0)])]:
            module[layer].weight = nn.Parameter(
                distribute_tensor(module[layer].weight, mesh, placements)
            )
        for parameter in module.parameters():
            parameter.detach().zero_()
    aiotensor.sync.load_into(module, url)
    whole = {
        n: t.full_tensor() if hasattr(t, "full_tensor") else t
        for n, t in module.state_dict().items()
    }
    assert_same(whole, dict(linear_model().state_dict()))
    return "same"


@pytest.mark.parametrize("layout", ["rows", "mixed"])
def test_each_rank_fills_its_shard(web, layout):
    web.files["/model"] = file = saved(linear_model())
    assert run_ranks(4, fill_shards, f"{web.url}/model", layout) == ["same"] * 4
    assert layout != "rows" or web.sent_nbytes <= 1.1 * len(file)


def checkpoint(seed=0, mesh=None):
    """Return a training state. With a `mesh`, its weights are distributed over that mesh."""
    tensors = {
        "rows": (noise((1001, 300), torch.float32, seed), Shard(0)),
        "columns": (noise((50, 7), torch.bfloat16, seed), Shard(1)),
        "few": (noise((2, 3), torch.int64, seed), Shard(0)),
        "copied": (noise((5,), torch.float32, seed), Replicate()),
    }
    weights = {
        name: distribute_tensor(tensor, mesh, [placement]) if mesh else tensor
        for name, (tensor, placement) in tensors.items()
    }
    groups = [{"lr": 0.1 * seed, "betas": (0.9, seed), "params": ["a", str(seed)]}]
    return {
        "model": weights | {"scalar": torch.tensor(seed), "none": torch.empty(0, 2)},
        "groups": groups,
    }


def save_checkpoint(rank, url, seed, how):
    state = checkpoint(seed, init_device_mesh("cpu", (4,))) | {
        "args": argparse.Namespace(seed=seed)
    }
    writer = aiotensor.distributed.StorageWriter(url, key=KEY, checksum="blake3", prune=True)
    if how == "die" and rank == 2:
        writer.write_data = lambda *_: os._exit(1)
    if how == "async":
        dcp.async_save(state, storage_writer=writer).result()
    else:
        dcp.save(state, storage_writer=writer)
    return "saved"


def load_checkpoint(rank, url, seed):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    state = checkpoint(99, mesh) | {"args": None}
    dcp.load(state, storage_reader=aiotensor.distributed.StorageReader(url, key=KEY))
    assert state.pop("args") == argparse.Namespace(seed=seed)
    state["model"] = {
        n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in state["model"].items()
    }
    assert_same(state, checkpoint(seed))
    return "same"


def test_a_checkpoint_of_four_ranks_loads_on_any_number(tmp_path):
    url = str(tmp_path / "run") + "/"
    assert run_ranks(4, save_checkpoint, url, 1, "sync") == ["saved"] * 4
    assert run_ranks(4, save_checkpoint, url, 2, "async") == ["saved"] * 4
    assert len(list(Path(url).iterdir())) == 5
    assert "saved" not in run_ranks(4, save_checkpoint, url, 3, "die", timeout=5)
    for count in (1, 2, 3):
        assert run_ranks(count, load_checkpoint, url, 2) == ["same"] * count
    aiotensor.sync.convert(url, tmp_path / "whole", key=KEY, new_key=None)
    for whole in (aiotensor.sync.load(url, key=KEY), aiotensor.sync.load(tmp_path / "whole")):
        assert whole.pop("args").dtype == torch.uint8
        assert_same(whole, checkpoint(2))
    part = aiotensor.sync.load(
        url, key=KEY, slices={"model.rows": (slice(200, 800, 7), slice(5, 9))}
    )
    assert_same(part["model.rows"], checkpoint(2)["model"]["rows"][200:800:7, 5:9])
    # The next pruning save also deletes what the save that lost a rank has left.
    assert len(list(Path(url).iterdir())) > 5
    assert run_ranks(4, save_checkpoint, url, 4, "sync") == ["saved"] * 4
    assert len(list(Path(url).iterdir())) == 5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_on_every_store(folder):
    dcp.save(
        checkpoint(1), storage_writer=aiotensor.distributed.StorageWriter(f"{folder}/run.aiot")
    )
    state = checkpoint(2)
    dcp.load(state, storage_reader=aiotensor.distributed.StorageReader(f"{folder}/run.aiot"))
    assert_same(state, checkpoint(1))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_reader_casts_in_inference_mode_bumps_versions_and_takes_a_client(tmp_path):
    url = f"file://{tmp_path}/new/run.aiot"
    saved_state = {"w": argparse.Namespace(), "model": {"w": torch.ones(3)}}
    dcp.save(saved_state, storage_writer=aiotensor.distributed.StorageWriter(url))
    with aiotensor.sync.Client() as client:
        for mode in (torch.inference_mode, torch.no_grad):
            reader = aiotensor.distributed.StorageReader(url, root="model", client=client)
            with mode():
                state = {"w": torch.zeros(3, dtype=torch.float64)}
                dcp.load(state, storage_reader=reader)
            assert state["w"].tolist() == [1, 1, 1]
        assert state["w"]._version > 0 and client.stats.bytes_read > 0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_writer_refuses_another_format(tmp_path):
    writer = aiotensor.distributed.StorageWriter(tmp_path / "run.safetensors")
    with pytest.raises(dcp.CheckpointException, match="convert it"):
        dcp.save({"w": torch.ones(3)}, storage_writer=writer)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older FSDP2 cannot run forward on a CPU")
def test_the_example_under_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    command += ["-m", "examples.torchrun_load", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.check_output(command, env=environment, text=True).count("agrees") == 2
