"""`CheckpointManager` with `full_every`, `compress`, `sign` and `trust`."""

import itertools
import os
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

import aiotensor
from aiotensor import sync
from aiotensor.drivers.store import Store
from harness.ranks import run_ranks
from tests.deltas.states import KEY, module_of, state_of, versions
from tests.golden.coded import ED25519, P256
from tests.support.compare import assert_same
from tests.support.samples import MIB, flipped


def bases_of(run, **options):
    counts = {}
    for step in run.steps():
        with sync.open(run.url(step), **options) as checkpoint:
            counts[step] = len(checkpoint.bases)
    return counts


def test_pruning_keeps_the_bases_of_every_kept_step(folder):
    states, kept = versions(8, 1000), []
    with sync.CheckpointManager(folder, keep=2, full_every=3, key=KEY, compress=True) as run:
        for step, state in enumerate(states):
            run.save(state, step)
            run.wait()
            kept.append(run.steps())
            for older in kept[-1]:
                assert_same(run.load(older), states[older])
        assert bases_of(run, key=KEY) == {6: 0, 7: 1}
    assert kept[3:7] == [[0, 1, 2, 3], [3, 4], [3, 4, 5], [3, 4, 5, 6]]


def test_a_new_writer_keeps_the_old_chain_until_it_is_not_needed(tmp_path):
    states = versions(5, 1000)
    with sync.CheckpointManager(tmp_path, keep=2, full_every=9) as run:
        for step in range(3):
            run.save(states[step], step)
    with sync.CheckpointManager(tmp_path, keep=2) as run:
        run.save(states[3], 3)
        run.wait()
        assert bases_of(run) == {0: 0, 1: 1, 2: 2, 3: 0}
        with pytest.raises(ValueError, match="step 2 is a delta that needs step 1"):
            run.delete(1)
        run.save(states[4], 4)
        run.wait()
        assert run.steps() == [3, 4]


def test_a_step_is_saved_whole_if_its_base_has_gone(tmp_path):
    states = versions(4, 1000)
    with sync.CheckpointManager(tmp_path, keep=None, full_every=9) as run:
        for step in range(3):
            run.save(states[step], step)
        run.delete(2)
        run.save(states[3], 2)
        run.wait()
        assert bases_of(run) == {0: 0, 1: 1, 2: 0}
        os.remove(run.url(2))
        run.save(states[2], 3)
        run.wait()
        assert_same(run.load(), states[2])


@pytest.mark.parametrize("loss", ["first step", "shard", "last index"])
def test_a_step_is_saved_whole_if_its_chain_is_broken(tmp_path, loss):
    states = versions(4, 1000)
    with sync.CheckpointManager(tmp_path, keep=1, full_every=9, max_shard_bytes=2000) as run:
        for step in range(1 if loss == "shard" else 2):
            run.save(states[step], step)
        run.wait()
        if loss == "first step":
            sync.delete(run.url(0))
        elif loss == "shard":
            min(tmp_path.glob("step-00000000-*")).unlink()
        else:
            os.truncate(run.url(1), 50)
        for step in (2, 3):
            run.save(states[step], step)
        run.wait()
        assert bases_of(run) == {2: 0, 3: 1}
        assert_same(run.load(), states[3])


def test_a_broken_chain_names_a_step_that_loads(tmp_path):
    states = versions(6, 1000)
    with sync.CheckpointManager(tmp_path, keep=None, full_every=3) as run:
        for step, state in enumerate(states):
            run.save(state, step)
        run.wait()
        base = Path(run.url(3))
        base.write_bytes(flipped(base.read_bytes(), 2000))
        with pytest.raises(aiotensor.IntegrityError, match=r"steps 3 to 5, .* that chain is 2"):
            run.load()
        with pytest.raises(aiotensor.IntegrityError, match=r"with step=2$"):  # delete(3) is refused
            run.load(3)
        base.unlink()
        with pytest.raises(aiotensor.NotFoundError, match=r"3 to 5 are lost .* with step=2$"):
            run.load()
        assert_same(run.load(2), states[2])


@pytest.mark.parametrize("key", [None, KEY[::-1]])
def test_a_writer_without_the_key_orphans_no_step(tmp_path, key):
    states = versions(3, 1000)
    with sync.CheckpointManager(tmp_path, full_every=9, key=KEY) as run:
        for step in range(2):
            run.save(states[step], step)
    with sync.CheckpointManager(tmp_path, keep=2, key=key) as run:
        with pytest.raises(aiotensor.WrongKeyError):
            run.delete(0)
        run.save(states[2], 2)
        run.wait()
        assert run.steps() == [0, 1, 2]


@pytest.mark.parametrize("folder", ["memory"], indirect=True)
async def test_a_writer_that_dies_at_any_change_orphans_no_step(folder, monkeypatch):
    states, changes_left = versions(5, 100), 0

    def mortal(method):
        async def change(*args, **options):
            nonlocal changes_left
            if (changes_left := changes_left - 1) < 0:
                raise aiotensor.TransportError("dead")
            return await method(*args, **options)

        return change

    monkeypatch.setattr(Store, "write", mortal(Store.write))
    monkeypatch.setattr(Store, "delete", mortal(Store.delete))
    for limit in itertools.count():
        url, changes_left = f"{folder}/{limit}", limit
        with warnings.catch_warnings(action="ignore"), suppress(aiotensor.TransportError):
            async with aiotensor.CheckpointManager(url, keep=1, full_every=3) as run:
                for step in range(4):
                    await run.save(states[step], step)
        has_survived, changes_left = changes_left >= 0, 1000
        async with aiotensor.CheckpointManager(url, keep=1, full_every=3) as run:
            for step in await run.steps():
                assert_same(await run.load(step), states[step])
            await run.save(states[4], 4)
            await run.wait()
            assert await run.steps() == [4]
        if has_survived:
            break


@pytest.mark.parametrize("folder", ["memory", "s3", "redis"], indirect=True)
def test_a_slow_reader_moves_on_when_its_bases_are_deleted(folder):
    states = versions(4, 1000)
    with sync.CheckpointManager(folder, full_every=9) as run:
        for step in range(3):
            run.save(states[step], step)

    def overtake(name):
        with sync.CheckpointManager(folder, keep=1) as writer:
            if writer.latest() == 2:
                writer.save(states[3], 3)
        return name

    worker = module_of(states[0])
    with sync.CheckpointManager(folder) as run:
        assert run.load_into(worker, rename=overtake).step == 3
    assert_same(state_of(worker), states[3])


def test_neither_trainer_nor_worker_fetches_a_base(tmp_path):
    states = versions(3)
    model, worker = module_of(states[0]), module_of(states[0])
    with sync.Client() as client:
        options = {"full_every": 9, "sign": ED25519, "trust": ED25519.public_key()}
        with sync.CheckpointManager(tmp_path, client=client, max_shard_bytes=MIB, **options) as run:
            for step, state in enumerate(states):
                model.load_state_dict(state)
                run.save(model, step)
            run.wait()
            for step in (1, 2):
                assert run.load_into(worker, step).step == step
                assert_same(state_of(worker), states[step])
    assert client.stats.bytes_read < MIB
    with sync.CheckpointManager(tmp_path, trust=P256.public_key()) as run:
        with pytest.raises(aiotensor.IntegrityError, match="trusted signer") as caught:
            run.load()
        assert "damaged" not in str(caught.value)


def save_on_rank(rank, folder):
    import torch

    state, options = versions(1, 4000)[0], {"sign": P256, "trust": P256.public_key()}
    group = torch.distributed.group.WORLD
    with sync.CheckpointManager(folder, group=group, compress=True, **options) as run:
        run.save(state, 1)
        loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        run.load_into(loaded)
    assert_same(loaded, state)
    return "same"


def test_ranks_compress_and_sign(tmp_path):
    assert run_ranks(2, save_on_rank, tmp_path) == ["same"] * 2
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 15_000
