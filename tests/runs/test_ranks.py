"""`CheckpointManager` on a process group."""

import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import aiotensor
from aiotensor import sync
from aiotensor.drivers.store import Store
from harness.ranks import run_ranks
from tests.support.compare import assert_same
from tests.support.stores import names_in

KEY = bytes(range(32))


def new_model(seed):
    torch.manual_seed(seed)
    module = fully_shard(nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 5)))
    return module, torch.optim.AdamW(module.parameters())


def whole(module, optimizer):
    moments = [optimizer.state[parameter]["exp_avg"] for parameter in module.parameters()]
    return [tensor.full_tensor().tolist() for tensor in (*module.parameters(), *moments)]


def open_run(folder):
    return sync.CheckpointManager(folder, keep=2, key=KEY, group=distributed.group.WORLD)


def train(rank, folder):
    module, optimizer = new_model(0)
    with open_run(folder) as run:
        for step in range(5):
            module(torch.ones(7) * step).sum().backward()
            optimizer.step()  # its collectives run beside the previous step's save
            if step < 4:
                weights, moments = get_state_dict(module, optimizer)
                run.save({"model": weights, "optimizer": moments, "step": step}, step)
                saved = whole(module, optimizer)
    return saved


def resume(rank, folder):
    module, optimizer = new_model(1)
    with open_run(folder) as run:
        weights, moments = get_state_dict(module, optimizer)
        state = {"model": weights, "optimizer": moments, "step": None}
        report = run.load_into(state)
        set_state_dict(module, optimizer, model_state_dict=weights, optim_state_dict=moments)
        resumed = whole(module, optimizer)
        assert run.load_into(module, 2, root="model").step == 2
        assert whole(module, optimizer)[0] != resumed[0]
        run.delete(2)
    return report.step, state["step"], resumed


def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    saved, also_saved = run_ranks(2, train, tmp_path)
    assert saved == also_saved and len(names_in(tmp_path)) == 1 + 2 * 3
    assert run_ranks(3, resume, tmp_path) == [(3, 3, saved)] * 3
    with sync.CheckpointManager(tmp_path, key=KEY) as run:
        assert run.steps() == [3]
        assert_same(run.load()["model"]["0.weight"], torch.tensor(saved[0]))


def fail_in_turns(rank, folder):
    module, _ = new_model(0)
    outcomes, write = [], Store.write

    async def refuse_shards(store, url, *args, **options):
        if "-of-0" in url:
            raise aiotensor.StoreFullError("full")
        await write(store, url, *args, **options)

    with open_run(folder) as run:
        for state, step in [(module, rank), ([] if rank else module, 1), (module, 1), (module, 2)]:
            Store.write = refuse_shards if rank and len(outcomes) == 2 else write
            try:
                run.save(state, step)
                run.wait()
                outcomes.append(None)
            except Exception as error:
                outcomes.append(type(error).__name__)
        return outcomes, run.steps()


def test_a_failure_on_one_rank_is_raised_on_all_and_the_run_goes_on(tmp_path):
    expected = ["ValueError", "TypeError", "StoreFullError", None], [2]
    assert run_ranks(2, fail_in_turns, tmp_path) == [expected] * 2
    assert len(names_in(tmp_path)) == 4
