"""The blocking calls: parity with the async calls, threads, Ctrl-C, fork and exit."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiotensor
from aiotensor import sync
from tests.support.compare import assert_same
from tests.support.samples import MIB, blocks, model

URL = "test://model"


def run_script(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_async_call_has_a_blocking_twin():
    def is_async(function):
        inner = inspect.unwrap(function)
        return inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)

    names = [name for name in aiotensor.__all__ if is_async(getattr(aiotensor, name))]
    assert {"load", "open"} <= set(names) <= set(sync.__all__)
    for name in set(sync.__all__) - {"huggingface"}:  # its twin is in `integrations`
        blocking, asynchronous = getattr(sync, name), getattr(aiotensor, name)
        if inspect.isfunction(blocking) or name == "Client":
            assert (
                inspect.signature(blocking).parameters == inspect.signature(asynchronous).parameters
            )
        if inspect.isclass(blocking):
            public = {
                n.replace("aclose", "close") for n in dir(asynchronous) if not n.startswith("_")
            }
            assert public <= set(dir(blocking))


async def test_inside_a_running_loop(path):
    sync.save(model(), path)
    assert_same(sync.load(path), model())
    assert sync.verify(path).checked == list(model())
    with sync.open(path) as checkpoint:
        assert_same(checkpoint.get("bias"), model()["bias"])
        assert_same(dict(checkpoint.stream()), model())
        unfinished = checkpoint.stream()
        next(unfinished)
    with pytest.raises(ValueError, match="closed"):
        next(unfinished)


def test_a_stream_is_lazy_and_stops_with_the_loop(store):
    sync.save(blocks(64), URL)
    with sync.Client(max_inflight_bytes=4 * MIB) as client, sync.open(URL, client=client) as opened:
        for _ in opened.stream():
            break
        assert store.active == 0
        assert store.read_nbytes < 8 * MIB


def test_one_client_from_many_threads(store):
    sync.save(model(), URL)
    with sync.Client() as client, ThreadPoolExecutor(4) as threads:
        for loaded in threads.map(lambda _: sync.load(URL, client=client), range(8)):
            assert_same(loaded, model())
    assert len(store.options) == 2
    with pytest.raises(ValueError, match="closed"):
        sync.load(URL, client=client)


async def test_each_facade_takes_its_own_client():
    with pytest.raises(TypeError, match=r"sync\.Client"):
        sync.load(URL, client=aiotensor.Client())
    with pytest.raises(TypeError, match=r"sync\.Client"):
        await aiotensor.load(URL, client=sync.Client())


@pytest.fixture
def ctrl_c():
    """Make SIGINT raise KeyboardInterrupt. A shell's background job starts with it ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_cancels_and_waits_for_the_clean_up(store, ctrl_c):
    sync.save(blocks(1), URL)
    cleaned = []

    async def interrupt(offset, nbytes):
        if nbytes >= MIB:
            try:
                os.kill(os.getpid(), signal.SIGINT)
                await asyncio.sleep(3600)
            finally:
                await asyncio.sleep(0.1)
                cleaned.append(True)

    store.before_read = interrupt
    with pytest.raises(KeyboardInterrupt):
        sync.load(URL)
    assert (cleaned, store.opened) == ([True], 0)


def test_sys_exit_in_a_callback(path):
    with pytest.raises(SystemExit):
        sync.save(model(), path, progress=lambda done, _: done and sys.exit())
    assert not list(path.parent.iterdir())


def test_after_fork_and_at_exit(path):
    script = """
        import atexit, os, sys, torch
        from aiotensor import sync

        path = sys.argv[1]
        sync.save({"w": torch.ones(1 << 21)}, path)
        with sync.Client() as client, sync.open(path, client=client) as inherited:
            sync.load(path, client=client, dtype="float16")
            child = os.fork()
            for shared in (client, None):
                assert sync.load(path, client=shared, dtype="float16")["w"][-1] == 1
            if not child:
                try:
                    inherited.get("w")
                except ValueError as error:
                    print(error, flush=True)
        if not child:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        if sys.version_info[:2] != (3, 12):  # Python 3.12 starts no threads at exit
            atexit.register(sync.save, "saved at exit", path)
    """
    assert "before a fork" in run_script(script, path)
    assert sys.version_info[:2] == (3, 12) or sync.load(path) == "saved at exit"


@pytest.mark.parametrize("folder", ["s3", "redis"], indirect=True)
def test_a_store_after_a_child_has_exited_and_at_exit(folder):
    script = """
        import atexit, os, sys, torch
        from aiotensor import sync

        folder = sys.argv[1].replace("127.0.0.1", "localhost")  # a name takes a thread to look up
        with sync.Client(storage_options={folder: {"timeout": 5, "retries": 0}}) as client:
            sync.save("before", f"{folder}/a", client=client)
            if not (child := os.fork()):
                sys.exit(0)
            os.waitpid(child, 0)
            sync.save("after", f"{folder}/a", client=client)
        if sys.version_info[:2] != (3, 12):
            atexit.register(sync.save, "at exit", f"{folder}/b")
            sync.start_save(torch.ones(1 << 22), f"{folder}/c")
    """
    run_script(script, folder)
    assert sync.load(f"{folder}/a") == "after"
    if sys.version_info[:2] != (3, 12):
        assert sync.load(f"{folder}/b") == "at exit"
        assert sync.load(f"{folder}/c").sum() == 1 << 22


def test_listing_imports_no_torch_and_a_cpu_load_starts_no_cuda(path):
    """Without a GPU, CUDA can never start, so the test records the calls that would start it."""
    sync.save(model(), path)
    script = """
        import sys, aiotensor

        with aiotensor.sync.open(sys.argv[1]) as checkpoint:
            assert checkpoint.tensors["bias"].shape == (3,)
        aiotensor.sync.verify(sys.argv[1])
        print(sorted({"torch", "numpy", "aiohttp", "botocore", "redis"} & set(sys.modules)))

        import torch

        calls = []

        def recording(name):
            def record(*args, **kwargs):
                calls.append(name)
                raise RuntimeError(f"torch.cuda.{name} would start CUDA")

            return record

        # Pretend to have a GPU, so that code which first asks for one goes on to use it.
        torch.cuda.is_available = lambda: True
        torch.cuda.device_count = lambda: 1
        for name in (
            "_lazy_init", "init", "current_device", "set_device",
            "current_stream", "default_stream", "synchronize", "Stream",
        ):
            setattr(torch.cuda, name, recording(name))

        aiotensor.sync.load(sys.argv[1])
        print(calls, torch.cuda.is_initialized())
    """
    assert run_script(script, path).split() == ["[]", "[]", "False"]
