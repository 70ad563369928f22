"""Loads, `load_into` and saves with GPU tensors. Each test runs on simulated and on real GPUs."""

import asyncio
import logging
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import aiotensor
from aiotensor.tensors import cuda, snapshot
from tests.support.compare import assert_same
from tests.support.gpus import KINDS, spy, start_gpus
from tests.support.samples import MIB, PACKED, blocks, model, noise

URL = "test://model"


@pytest.fixture(params=KINDS)
def gpus(request, monkeypatch, store):
    """The GPUs, with the last one selected, and a current stream that is not the default one."""
    started = start_gpus(request.param, monkeypatch)
    cuda.calls.set_device(started.last)
    started.use_new_stream()
    yield started
    started.close()


@pytest.fixture(params=["async", "blocking"])
def call(request):
    """Makes a call by its name, on the test's thread, in the async or the blocking way."""

    async def call(name, *args, **options):
        if request.param == "blocking":
            return getattr(aiotensor.sync, name)(*args, **options)
        return await getattr(aiotensor, name)(*args, **options)

    return call


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 3))


def selection():
    device = cuda.calls.current_device()
    return device, cuda.calls.current_stream(device)


def assert_ready(gpus, found, expected):
    """Assert that `found` is on the caller's GPU, has its values already, and keeps them."""
    assert {cuda.calls.index_of(tensor) for tensor in found.values()} == {gpus.last}
    for _ in range(2):
        assert_same({name: gpus.peek(tensor) for name, tensor in found.items()}, dict(expected))
        gpus.synchronize()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("how", ["load", "mmap", "stream"])
async def test_a_transform_runs_on_the_callers_gpu_and_stream(gpus, call, path, how, device):
    await aiotensor.save(state := blocks(3), path)
    seen = []

    def transform(name, tensor):
        seen.append(selection())
        tensor = tensor.cuda()
        gpus.later(lambda: tensor.add_(1))
        return tensor

    options = {"device": "cpu" if how == "mmap" else device, "transform": transform}
    if how == "stream":
        async with aiotensor.open(path) as checkpoint:
            async for name, tensor in checkpoint.stream(**options):
                assert_same(gpus.peek(tensor), state[name] + 1)
    else:
        loaded = await call("load", path, mmap=how == "mmap", **options)
        assert_ready(gpus, loaded, {name: tensor + 1 for name, tensor in state.items()})
    assert seen == [selection()] * 3


async def test_a_worker_does_not_keep_the_selection_of_an_earlier_call(gpus):
    await aiotensor.save(blocks(8), URL)
    async with aiotensor.Client() as client:
        for _ in range(2):
            seen = []
            await aiotensor.load(
                URL,
                client=client,
                transform=lambda _, t, seen=seen: (seen.append(selection()), t)[1],
            )
            assert seen == [selection()] * 8
            cuda.calls.set_stream(cuda.calls.default_stream(gpus.last))
            cuda.calls.set_device(0)


async def test_the_hooks_and_the_transform_of_a_save_run_on_the_callers_gpu(gpus, call):
    module, seen = nn.Linear(4, 4), []
    module.register_state_dict_pre_hook(lambda *_: seen.append(selection()))

    def transform(name, tensor):
        seen.append(selection())
        tensor = tensor.cuda()
        gpus.later(lambda: tensor.data.fill_(3))
        return tensor

    await call("save", module, URL, transform=transform)
    assert seen == [selection()] * 3
    assert all(tensor.eq(3).all() for tensor in (await aiotensor.load(URL)).values())


@pytest.mark.parametrize("options", [{}, {"atomic": True}, {"transform": lambda _, tensor: tensor}])
async def test_load_into_writes_after_the_callers_kernels(gpus, call, options):
    await aiotensor.save(network(1), URL)
    module = network(2).cuda()
    state = module.state_dict()
    gpus.later(lambda: [tensor.data.fill_(7) for tensor in state.values()])
    await call("load_into", module, URL, **options)
    assert_ready(gpus, state, network(1).state_dict())


async def test_an_atomic_commit_follows_a_forward_that_was_queued_during_the_load(gpus):
    await aiotensor.save(network(1), URL)
    module, read = network(2).cuda(), []

    class ForwardBeforeTheCommit:
        async def __aenter__(self):
            gpus.later(lambda: read.append(module[0].weight.detach().clone()))

        async def __aexit__(self, *_):
            pass

    await aiotensor.load_into(module, URL, atomic=True, lock=ForwardBeforeTheCommit())
    assert_ready(gpus, module.state_dict(), network(1).state_dict())
    assert_same(read, [network(2)[0].weight.detach()])


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_meta_module_and_its_hooks_are_on_the_callers_gpu(gpus, call, atomic):
    await aiotensor.save(network(1), URL)
    with aiotensor.empty_weights():
        module = network(2)
    seen = []

    def hook(*_):
        seen.append(selection())
        gpus.later(lambda: module[2].bias.data.fill_(5))

    module.register_load_state_dict_post_hook(hook)
    await call("load_into", module, URL, device="cuda", atomic=atomic)
    assert seen == [selection()]
    expected = network(1).state_dict() | {"2.bias": torch.full((3,), 5.0)}
    assert_ready(gpus, module.state_dict(), expected)


async def test_verify_sees_what_the_callers_kernels_write(gpus, call):
    module = network(1).cuda()
    await aiotensor.save(module, URL)
    await call("verify", URL, module=module)
    gpus.later(lambda: module[2].bias.data.add_(1))
    with pytest.raises(aiotensor.MismatchError, match=r"2\.bias"):
        await call("verify", URL, module=module)


async def test_start_save_copies_to_pinned_memory_and_waits_once(gpus, monkeypatch):
    monkeypatch.setattr(snapshot, "_SLAB_NBYTES", MIB)
    values = model() | {"odd": noise(3), "wide": noise((300, 700), torch.int64)}
    state = {name: torch.zeros_like(tensor).cuda() for name, tensor in values.items()}
    sources = {name: tensor.cuda() for name, tensor in values.items()}
    gpus.later(lambda: [state[name].data.copy_(sources[name]) for name in sources])
    others = {"none": torch.empty(0).cuda(), "host": torch.ones(2), "step": 7}
    pinned, waits = spy(monkeypatch, "allocate_pinned"), spy(monkeypatch, "synchronize")
    pending = await aiotensor.start_save(state | {"t": state["wide"].T} | others, URL)
    for tensor in state.values():
        tensor.zero_()
    await pending.wait()
    assert len(waits) == 1
    nbytes = sum(tensor.nbytes for tensor in values.values()) + values["wide"].nbytes
    assert nbytes <= sum(size for size, _ in pinned) < nbytes + 1024
    assert {size for size, _ in pinned[:-1]} == {MIB}  # torch would round other sizes up
    assert_same(await aiotensor.load(URL), values | {"t": values["wide"].T} | others)


async def test_start_save_notices_a_change_during_its_copy(gpus, monkeypatch):
    tensor, allocate = torch.zeros(100).cuda(), cuda.calls.allocate_pinned

    def change_and_allocate(*args):
        tensor.add_(1)
        return allocate(*args)

    monkeypatch.setattr(cuda.calls, "allocate_pinned", change_and_allocate)
    with pytest.raises(aiotensor.SourceChangedError, match="'w'"):
        await aiotensor.start_save({"w": tensor}, URL)


async def read_stream(module, client):
    async with aiotensor.open(URL, client=client) as checkpoint:
        return [name async for name, _ in checkpoint.stream(device="cuda")]


async def save_in_background(module, client):
    await (await aiotensor.start_save(module, "test://other", client=client)).wait()


async def write_one_by_one(module, client):
    async with aiotensor.create("test://other", client=client) as writer:
        await writer.write("weight", module[0].weight)


GPU_CALLS = [
    lambda module, client: aiotensor.load(URL, device="cuda", client=client),
    lambda module, client: aiotensor.load(
        URL, device="cuda", client=client, transform=lambda _, t: t
    ),
    lambda module, client: aiotensor.load_into(module, URL, client=client),
    lambda module, client: aiotensor.verify(URL, module=module, client=client),
    lambda module, client: aiotensor.save(module, "test://other", client=client),
    read_stream,
    save_in_background,
    write_one_by_one,
]


async def until_waiting(tasks, polls):
    """Return once each task polls an event of its own, or one has ended."""
    while len({id(event) for (event,) in polls}) < len(tasks):
        if (await asyncio.wait(tasks, timeout=0.005, return_when=asyncio.FIRST_COMPLETED))[0]:
            return


@pytest.mark.parametrize("ending", ["finish", "cancel"])
async def test_calls_that_wait_for_a_busy_gpu_hold_no_thread(gpus, monkeypatch, ending):
    await aiotensor.save(network(1), URL)
    modules = [network(1).cuda() for _ in GPU_CALLS]
    async with aiotensor.Client() as client:
        for start, module in zip(GPU_CALLS, modules, strict=True):
            await start(module, client)  # a real GPU may block in a first allocation or launch
        polls, waits = spy(monkeypatch, "has_fired"), spy(monkeypatch, "synchronize")
        with gpus.busy() as is_busy:
            tasks = [
                asyncio.create_task(start(module, client))
                for start, module in zip(GPU_CALLS, modules, strict=True)
            ]
            await until_waiting(tasks, polls)
            on_cpu = await aiotensor.load(URL, select="2.bias", client=client)
            assert not waits and not any(task.done() for task in tasks)
            if ending == "cancel":
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            assert is_busy()
        if ending == "finish":
            await asyncio.gather(*tasks)
    assert_same(on_cpu["2.bias"], network(1)[2].bias.detach())


@pytest.mark.parametrize("how", ["load", "save"])
async def test_copies_do_not_wait_for_kernels_that_are_queued_later(gpus, store, how):
    state = {name: tensor.cuda() for name, tensor in blocks(12).items()}
    became_busy = []

    async def become_busy(*_):
        if any(progress) and not became_busy:
            became_busy.append(stack.enter_context(gpus.busy()))

    async def run():
        options = {"client": client, "progress": lambda done, _: progress.append(done)}
        if how == "load":
            return await aiotensor.load(URL, device="cuda", **options)
        return await aiotensor.save(state, URL, **options)

    await aiotensor.save(state, URL)
    async with aiotensor.Client(max_inflight_bytes=2 * MIB) as client:
        progress = []
        await run()  # a real GPU may block in a first allocation
        progress = []
        store.before_read = store.before_chunk = become_busy
        with ExitStack() as stack:
            await run()
            [is_busy] = became_busy
            assert is_busy()


@pytest.mark.parametrize("how", ["load", "save", "start_save"])
async def test_a_failure_to_pin_is_logged_once_and_is_no_error(gpus, monkeypatch, caplog, how):
    def refuse(nbytes, index):
        raise RuntimeError("CUDA error: out of memory")

    state = {name: tensor.cuda() for name, tensor in model().items()}
    await aiotensor.save(model(), URL)
    monkeypatch.setattr(cuda.calls, "allocate_pinned", refuse)
    monkeypatch.setattr(snapshot, "_SLAB_NBYTES", MIB)
    if how == "save":
        await aiotensor.save(state, URL)
    elif how == "start_save":
        await (await aiotensor.start_save(state, URL)).wait()
    assert_same(await aiotensor.load(URL, device="cuda" if how == "load" else "cpu"), model())
    [record] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "could not pin" in record.message and "out of memory" in record.message


async def test_deterministic_mode_with_a_dtype_that_torch_cannot_fill(gpus):
    await aiotensor.save(state := {"w": noise((30, 40), PACKED)}, URL)
    torch.use_deterministic_algorithms(True)
    try:
        loaded = await aiotensor.load(URL, device="cuda")
        await (await aiotensor.start_save(loaded, URL)).wait()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(await aiotensor.load(URL), state)
