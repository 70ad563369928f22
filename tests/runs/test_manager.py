"""`CheckpointManager` in one process: order, retention, errors and readers."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import weakref
from functools import partial

import numpy
import pytest
import torch

import aiotensor
from aiotensor import CheckpointManager, sync
from aiotensor.api.blocking_save import SaveHandle
from aiotensor.drivers.store import Store
from aiotensor.runs.folder import LIST_NAME, step_name
from aiotensor.tensors import snapshot
from tests.support.compare import assert_same
from tests.support.samples import MIB, flipped, model
from tests.support.stores import names_in

KEY = bytes(range(32))


def state_at(step):
    return {"weight": torch.full((4, 8), float(step)), "bias": torch.full((4,), float(step))}


def only(*steps):
    return {LIST_NAME, *map(step_name, steps)}


def save_steps(folder, *steps, **options):
    with sync.CheckpointManager(folder, **options) as run:
        for step in steps:
            run.save(state_at(step), step)


@pytest.fixture
def gate(monkeypatch):
    """Holds back the write of each step until `gate.open(step)`, which can also make it fail."""
    write = Store.write

    class Gate:
        def __init__(self):
            self.outcomes = {}

        def outcome(self, name):
            return self.outcomes.setdefault(name, asyncio.get_running_loop().create_future())

        def open(self, step, error=None):
            self.outcome(step_name(step)).set_result(error)

    async def held_write(store, url, *args, **options):
        if url.endswith(".aiot") and (error := await gate.outcome(url.rpartition("/")[2])):
            raise error
        await write(store, url, *args, **options)

    gate = Gate()
    monkeypatch.setattr(Store, "write", held_write)
    return gate


@pytest.mark.parametrize("options", [{}, {"key": KEY, "max_shard_bytes": 20}])
async def test_a_run_keeps_its_last_steps_on_every_store(folder, options):
    folder += "/run"
    async with CheckpointManager(folder, keep=2, **options) as run:
        assert (await run.steps(), await run.latest()) == ([], None)
        with pytest.raises(aiotensor.NotFoundError, match="no steps yet"):
            await run.load()
        state = state_at(0)
        for step in (0, 9, 10, 123456789):
            state["weight"].fill_(step), state["bias"].fill_(step)
            await run.save(state, step=step, metadata={"at": str(step)})
            state["weight"].fill_(-1)
    async with CheckpointManager(folder, key=options.get("key")) as run:
        assert (await run.steps(), await run.latest()) == ([10, 123456789], 123456789)
        assert_same(await run.load(), state_at(123456789))
        report = await run.load_into(module := torch.nn.Linear(8, 4), step=10)
        assert_same(dict(module.state_dict()), state_at(10))
        async with aiotensor.open(run.url(10), key=options.get("key")) as checkpoint:
            assert (report.step, report.digest, report.metadata) == (
                10,
                checkpoint.digest,
                {"at": "10"},
            )
        with pytest.raises(aiotensor.NotFoundError, match="no step 9; its newest steps are 10, 1"):
            await run.load(9)
        assert await aiotensor.list_checkpoints(folder) == [run.url(10), run.url(123456789)]
    assert len(names_in(folder)) == (7 if options else 3)


async def test_saves_commit_in_order_with_one_snapshot_waiting(tmp_path, gate):
    async with CheckpointManager(tmp_path, keep=1) as run:
        gate.open(2), gate.open(3)
        await run.save(state_at(1), 1)
        await run.save(state_at(2), 2)
        third = asyncio.ensure_future(run.save(state_at(3), 3))
        await asyncio.wait([third], timeout=0.2)
        assert not third.done() and await run.steps() == []
        gate.open(1)
        await third
    assert names_in(tmp_path) == only(3)


async def test_buffers_are_reused_and_the_state_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_SLAB_NBYTES", MIB)
    async with CheckpointManager(tmp_path) as run:
        slabs = []
        odd = {"t": torch.rand(700, 600).T, "array": numpy.arange(MIB), "none": torch.empty(0)}
        for step, state in enumerate([model(0), model(1), odd | model(2), {"w": torch.ones(3)}]):
            await run.save(state, step)
            await run.wait()
            assert_same(await run.load(), state)
            [memory] = run._writer._free_memory
            slabs.append([slab.obj for slab in next(iter(memory.values()))])
        assert slabs[0] == slabs[1] and slabs[2][:12] == slabs[0][:12] and slabs[3] == slabs[0][:1]


def test_a_blocking_save_does_not_keep_the_state(tmp_path, monkeypatch):
    may_write, write = threading.Event(), Store.write

    async def held_write(*args, **options):
        while not may_write.is_set():
            await asyncio.sleep(0.01)
        await write(*args, **options)

    monkeypatch.setattr(Store, "write", held_write)
    with sync.CheckpointManager(tmp_path) as run:
        tensor = torch.ones(4)
        reference = weakref.ref(tensor)
        run.save({"w": tensor}, 1)
        del tensor
        gc.collect()
        is_freed = reference() is None
        may_write.set()
    assert is_freed and names_in(tmp_path) == only(1)


@pytest.mark.parametrize("call", ["wait", "steps", "latest", "load", "aclose", "save"])
async def test_the_next_call_raises_a_background_error_once(tmp_path, gate, call):
    async with CheckpointManager(tmp_path, keep=1) as run:
        gate.open(1), gate.open(2, aiotensor.StoreFullError("full"))
        await run.save(state_at(1), 1)
        await run.save(state_at(2), 2)
        await run._saves.wait()
        with pytest.raises(aiotensor.StoreFullError, match="background save of step 2"):
            await getattr(run, call)(*([state_at(3), 3] if call == "save" else []))
    assert names_in(tmp_path) == only(1)


async def test_a_failed_step_can_be_saved_again(tmp_path, gate):
    async with CheckpointManager(tmp_path) as run:
        await run.save(state_at(1), 1)
        await run.save(state_at(2), 2)
        gate.open(1, aiotensor.AccessError("first")), gate.open(2, aiotensor.AccessError("second"))
        with pytest.raises(aiotensor.AccessError, match=r"first.*step 2 failed too.*second"):
            await run.wait()
        gate.outcomes.clear(), gate.open(1)
        await run.save(state_at(1), 1)
    assert names_in(tmp_path) == only(1)


async def test_leaving_after_an_error_still_waits_for_the_saves(tmp_path, gate):
    with pytest.warns(aiotensor.AiotensorWarning, match="step 2"), pytest.raises(KeyError):
        async with CheckpointManager(tmp_path) as run:
            await run.save(state_at(1), 1)
            await run.save(state_at(2), 2)
            gate.open(1), gate.open(2, aiotensor.AccessError())
            raise KeyError
    assert names_in(tmp_path) == only(1)
    with pytest.raises(ValueError, match="closed"):
        await run.latest()


async def test_cancelling_the_close_cancels_the_saves(tmp_path, gate):
    run = CheckpointManager(tmp_path)
    await run.save(state_at(1), 1)
    await run.save(state_at(2), 2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.aclose(), 0.1)
    assert names_in(tmp_path) <= only() and len(asyncio.all_tasks()) == 1


def test_the_interpreter_waits_for_a_manager_that_is_never_closed(tmp_path):
    script = """if True:
        import sys, torch, aiotensor
        run = aiotensor.sync.CheckpointManager(sys.argv[1], keep=1)
        for step in range(3):
            run.save({"w": torch.ones(1 << 22)}, step)
    """
    subprocess.run([sys.executable, "-W", "error", "-c", script, tmp_path], check=True, timeout=120)
    assert names_in(tmp_path) == only(2)


def test_steps_only_go_forward(tmp_path):
    save_steps(tmp_path, 5)
    with sync.CheckpointManager(tmp_path) as run:
        run.save(state_at(7), numpy.int64(7))
        for step in (7, 6, 5):
            with pytest.raises(ValueError, match="does not come after the run's step 7"):
                run.save(state_at(0), step)
        for step, error in [
            (-1, ValueError),
            (8.0, TypeError),
            (True, TypeError),
            ("8", TypeError),
        ]:
            with pytest.raises(error, match="step must be"):
                run.save(state_at(0), step)
        with pytest.raises(TypeError, match="'x'"):
            run.save({"x": object()}, 8)
        run.delete(7)
        run.save(state_at(6), 6)
        run.wait()
        save_steps(tmp_path, 20)
        run.save(state_at(8), 8)
        with pytest.raises(aiotensor.AlreadyExistsError, match="another writer"):
            run.wait()
    assert names_in(tmp_path) == only(5, 6, 20)


@pytest.mark.parametrize("damage", ["data", "index", "shard"])
def test_a_damaged_step_names_the_one_before_it(tmp_path, damage):
    save_steps(tmp_path, 10, 20, max_shard_bytes=20)
    shard = min(tmp_path.glob("step-00000020-*"))
    if damage == "shard":
        shard.unlink()
    else:
        path, position = (shard, 70) if damage == "data" else (tmp_path / step_name(20), -70)
        path.write_bytes(flipped(path.read_bytes(), position))
    module = torch.nn.Linear(8, 4)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with sync.CheckpointManager(tmp_path) as run:
        for call in (run.load, lambda: run.load_into(module)):
            with pytest.raises(aiotensor.AiotensorError, match="the step before it is 10"):
                call()
        assert_same(dict(module.state_dict()), before)
        run.delete(20)
        assert_same(run.load(), state_at(10))
    assert not list(tmp_path.glob("step-00000020*"))


def test_steps_under_an_old_key_are_pruned_too(folder):
    save_steps(folder, 1, key=KEY, max_shard_bytes=20)
    save_steps(folder, 2, key=KEY[::-1], keep=1)
    assert names_in(folder) == only(2)


def test_a_failed_deletion_is_a_warning_and_is_made_up_for(tmp_path, monkeypatch):
    async def refuse(store, url):
        raise aiotensor.AccessError("no")

    with monkeypatch.context() as patch, pytest.warns(aiotensor.AiotensorWarning, match="is saved"):
        patch.setattr(Store, "delete", refuse)
        save_steps(tmp_path, 1, 2, keep=1)
    save_steps(tmp_path, 3, keep=1)
    assert names_in(tmp_path) == only(3)


@pytest.mark.parametrize("step", [None, 1])
async def test_a_slow_reader_moves_on_unless_it_named_its_step(folder, step):
    """The reader has the index of step 1 when that is deleted, but has yet to open its shards."""
    save_steps(folder, 1, max_shard_bytes=20)
    newer = iter([2])

    def overtake(name):
        for number in newer:
            thread = threading.Thread(target=save_steps, args=(folder, number), kwargs={"keep": 1})
            thread.start(), thread.join()
        return name

    async with CheckpointManager(folder) as run:
        loading = run.load_into(module := torch.nn.Linear(8, 4), step, rename=overtake)
        if step is None:
            assert (await loading).step == 2
            assert_same(dict(module.state_dict()), state_at(2))
        else:
            with pytest.raises(aiotensor.NotFoundError, match="no step 1; its newest steps are 2"):
                await loading


@pytest.mark.parametrize("missing_status", [404, 403])
async def test_readers_follow_over_http(tmp_path, web, missing_status):
    def serve_folder(request):
        path = tmp_path / request.path.rpartition("/")[2]
        web.files = {request.path: path.read_bytes()} if path.is_file() else {}
        request.serve() if web.files else request.reply(missing_status)

    web.handler = serve_folder
    save_steps(tmp_path, 1, 2, key=KEY)
    options = {"key": KEY, "storage_options": {"concurrency": 1}}
    async with CheckpointManager(f"{web.url}/run", **options) as run:
        steps = run.watch(interval=0.01)
        assert await anext(steps) == 2 and await run.steps() == [1, 2]
        save_steps(tmp_path, 3, 4, key=KEY)
        assert await anext(steps) == 4
        # The writer is killed after the commit of step 5, and another before that of step 6.
        await aiotensor.save(state_at(5), tmp_path / step_name(5), key=KEY)
        listed = {"version": 1, "steps": [2, 3, 4], "unsettled": [5, 6]}
        (tmp_path / LIST_NAME).write_text(json.dumps(listed))
        assert await anext(steps) == 5 and await run.steps() == [2, 3, 4, 5]
        assert_same(await run.load(), state_at(5))
        with pytest.raises(ValueError, match="only reads"):
            await run.save(state_at(6), 6)
        await steps.aclose()


async def test_a_watch_never_goes_back_and_outlasts_an_outage(tmp_path, monkeypatch, caplog):
    save_steps(tmp_path, 1, 2)
    async with CheckpointManager(tmp_path) as run:
        steps = run.watch(interval=0.01)
        assert await anext(steps) == 2
        await run.delete(2)
        waiting = asyncio.ensure_future(anext(steps))
        await asyncio.wait([waiting], timeout=0.1)

        async def fail(*_):
            raise aiotensor.TransportError("down", retryable=True)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "list_folder", fail)
            while "could not look" not in caplog.text and not waiting.done():
                await asyncio.sleep(0.01)
        await run.save(state_at(3), 3)
        assert await waiting == 3
        await steps.aclose()


def test_a_lost_or_damaged_list_is_written_again(tmp_path):
    save_steps(tmp_path, 1)
    (tmp_path / LIST_NAME).write_text("{")
    save_steps(tmp_path, 2)
    (tmp_path / LIST_NAME).unlink()
    save_steps(tmp_path, 3)
    expected = {"version": 1, "steps": [1, 2, 3], "unsettled": []}
    assert json.loads((tmp_path / LIST_NAME).read_text()) == expected


def test_a_run_on_redis_outlives_its_list(redis_server, name):
    folder = f"{redis_server.url}/{name}"
    save_steps(folder, 1, 2)
    assert redis_server.client.delete(f"aiotensor:{name}/{LIST_NAME}")
    with sync.CheckpointManager(folder, keep=2) as run:
        assert run.latest() == 2
        run.save(state_at(3), 3)
    assert sync.list_checkpoints(folder) == [run.url(2), run.url(3)]


def test_a_home_folder_is_not_taken_for_an_empty_run():
    with pytest.raises(ValueError, match="expanduser"):
        sync.CheckpointManager("~/run")


def test_a_run_stays_in_its_folder_after_a_chdir(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    with sync.CheckpointManager("run") as run:
        monkeypatch.chdir("other")
        run.save(state_at(1), 1)
    assert names_in(tmp_path / "run") == only(1) and sync.exists(run.url(1))


def test_the_options_of_a_load_are_neither_ignored_nor_taken_for_damage(tmp_path):
    save_steps(tmp_path, 1, 2)
    with sync.CheckpointManager(tmp_path) as run:
        for call in (run.load, partial(run.load_into, torch.nn.Linear(8, 4))):
            with pytest.raises(TypeError, match="pass key to CheckpointManager"):
                call(key=KEY)
            for options in ({"expect": "blake3:" + "0" * 64}, {"format": "safetensors"}):
                with pytest.raises(aiotensor.AiotensorError) as caught:
                    call(**options)
                assert "is damaged" not in str(caught.value)


def test_a_last_save_works_after_ctrl_c_in_save(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    async def hang(*_, **__):
        await asyncio.Event().wait()

    with sync.CheckpointManager(tmp_path) as run:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Store, "write", hang)
            patch.setattr(SaveHandle, "__init__", interrupt)  # just after the snapshot
            run.save(state_at(1), 1)
        run.save(state_at(1), 1)
    assert names_in(tmp_path) == only(1)


def test_redis_holds_only_the_kept_steps(redis_server, name):
    with sync.CheckpointManager(f"{redis_server.url}/{name}", keep=2) as run:
        for step in range(10):
            run.save({"w": torch.ones(MIB // 2)}, step)
    keys = list(redis_server.client.scan_iter(f"aiotensor:{name}/*"))
    assert 4 * MIB < sum(map(redis_server.client.strlen, keys)) < 4 * MIB + 20_000


def test_a_store_that_cannot_delete_keeps_every_step(store):
    with pytest.raises(ValueError, match="keep=None"):
        save_steps("test://run", 1)
    save_steps("test://run", 1, 2, keep=None)
    with sync.CheckpointManager("test://run") as run:
        assert run.steps() == [1, 2] and next(run.watch()) == 2


def test_the_facades_have_the_same_members():
    def members(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert members(CheckpointManager) ^ members(sync.CheckpointManager) == {"aclose", "close"}
