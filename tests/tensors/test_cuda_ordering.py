"""The CUDA ordering rules of `tensors.devices`, tested without a GPU.

The tests run against a fake CUDA whose copies complete as late as possible.
"""

import pytest
import torch

import aiotensor
from tests.support.compare import assert_same
from tests.support.gpus import spy
from tests.support.late_cuda import LateCuda, Stream
from tests.support.samples import MIB, blocks, flipped, model

URL = "test://model"


@pytest.fixture
def gpu(monkeypatch, store):
    fake = LateCuda()
    fake.install(monkeypatch)
    yield fake
    assert not fake.has_pending_copies


async def test_tensors_are_ready_on_return_and_not_overwritten_later(gpu):
    await aiotensor.save(blocks(24) | model(), URL)
    async with aiotensor.Client(max_inflight_bytes=2 * MIB) as client:
        loaded = await aiotensor.load(URL, device="cuda", client=client)
    assert_same(loaded, blocks(24) | model())
    # Kernels of the memory's previous owner must have run before the copies, not after them.
    gpu.default_streams[0].synchronize()
    assert_same(loaded, blocks(24) | model())
    assert {gpu.index_of(tensor) for tensor in loaded.values()} == {0}


async def test_pinned_buffers_are_reused(gpu, monkeypatch):
    pinned = spy(monkeypatch, "allocate_pinned")
    await aiotensor.save(blocks(32), URL)
    async with aiotensor.Client(max_inflight_bytes=4 * MIB) as client:
        await aiotensor.load(URL, device="cuda", client=client)
    assert 0 < sum(nbytes for nbytes, _ in pinned) <= 4 * MIB


async def test_each_streamed_tensor_is_ready(gpu):
    await aiotensor.save(model(), URL)
    async with aiotensor.open(URL) as checkpoint:
        async for name, tensor in checkpoint.stream(device="cuda"):
            assert_same(tensor, model()[name])


async def test_casts_and_zeros_are_ordered_too(gpu):
    weight = torch.randn(3 * MIB)
    await aiotensor.save({"w": weight, "m": torch.empty(5, device="meta")}, URL)
    loaded = await aiotensor.load(URL, device="cuda", dtype=torch.half)
    gpu.default_streams[0].synchronize()
    assert_same(loaded, {"w": weight.half(), "m": torch.zeros(5).half()})


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_save_waits_for_work_queued_on_the_callers_stream(gpu, blocking):
    tensor = torch.zeros(2000, 2000).cuda()
    gpu.set_stream(Stream(0))
    gpu.current_stream(0).queue.append(lambda: tensor.data.add_(1))
    state = {"contiguous": tensor, "strided": tensor.T, "host": torch.ones(2)}
    if blocking:
        aiotensor.sync.save(state, URL)
    else:
        await aiotensor.save(state, URL)
    assert all(loaded.eq(1).all() for loaded in (await aiotensor.load(URL)).values())


@pytest.mark.parametrize("blocking", [False, True])
async def test_cuda_means_the_callers_current_device(gpu, blocking):
    await aiotensor.save(model(), URL)
    gpu.set_device(1)
    if blocking:
        aiotensor.sync.load(URL, device="cuda")
    else:
        await aiotensor.load(URL, device="cuda")
    assert gpu.used_devices == {1}


async def test_a_failed_load_leaves_no_copy_running(gpu, store):
    await aiotensor.save(blocks(40), URL)
    store.objects[URL] = flipped(store.objects[URL], 30 * MIB)
    with pytest.raises(aiotensor.IntegrityError):
        await aiotensor.load(URL, device="cuda")
    assert not gpu.has_pending_copies


async def test_the_cpu_path_touches_no_device(gpu):
    await aiotensor.save(model(), URL)
    await aiotensor.load(URL)
    assert not gpu.used_devices
