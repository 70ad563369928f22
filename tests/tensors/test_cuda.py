"""Saving and loading CUDA tensors. These tests need a real GPU."""

import asyncio

import numpy
import pytest
import torch

import aiotensor
from tests.support.compare import assert_same
from tests.support.samples import DTYPES, MIB, blocks, model, noise

pytestmark = pytest.mark.cuda


def keep_the_stream_busy():
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize("budget", [2 * MIB, 256 * MIB])
async def test_every_dtype_round_trips(path, budget):
    state = {str(dtype): noise((30, 40), dtype) for dtype in DTYPES} | model()
    state |= {"empty": torch.empty(3, 0), "scalar": torch.tensor(2)}
    await aiotensor.save(state | {"random": numpy.arange(3)}, path)
    async with aiotensor.Client(max_inflight_bytes=budget) as client:
        loaded = await aiotensor.load(path, device="cuda", client=client)
        assert loaded.pop("random").tolist() == [0, 1, 2]
        assert all(tensor.is_cuda for tensor in loaded.values())
        await aiotensor.save(loaded, path, client=client)
    assert_same(await aiotensor.load(path), state)


async def test_strided_and_conjugate_tensors(path):
    weight = torch.randn(2000, 3000, dtype=torch.complex64, device="cuda")
    state = {"t": weight.T, "conj": weight.conj(), "imag": weight.conj().imag, "cpu": torch.ones(2)}
    await aiotensor.save(state, path)
    assert_same(await aiotensor.load(path), state)


async def test_casts_on_the_device(path):
    weight = torch.randn(5 * MIB + 1)
    await aiotensor.save({"w": weight, "m": torch.empty(3, device="meta")}, path)
    loaded = await aiotensor.load(path, device="cuda", dtype=torch.bfloat16)
    assert_same(loaded, {"w": weight.bfloat16(), "m": torch.zeros(3).bfloat16()})


async def test_a_load_into_reused_memory_is_ready_on_another_stream(path):
    state = blocks(8, 8 * MIB)
    await aiotensor.save(state, path)
    earlier = [torch.empty(8 * MIB, dtype=torch.uint8, device="cuda") for _ in state]
    keep_the_stream_busy()
    while earlier:
        earlier.pop().fill_(7)
    loaded = await aiotensor.load(path, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        copies = {name: tensor.clone() for name, tensor in loaded.items()}
    torch.cuda.synchronize()
    assert_same(copies, state)
    assert_same(loaded, state)


def test_a_save_right_after_a_queued_operation(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(8 * MIB, device="cuda")
        keep_the_stream_busy()
        aiotensor.sync.save(tensor.add_(1), path)
    assert aiotensor.sync.load(path).eq(1).all()


async def test_a_cancelled_load_frees_its_device_memory(path):
    await aiotensor.save(blocks(64, 4 * MIB), path)
    before = torch.cuda.memory_allocated()

    def cancel_once_started(done, total):
        if done:
            task.cancel()

    task = asyncio.create_task(aiotensor.load(path, device="cuda", progress=cancel_once_started))
    await asyncio.wait([task])
    assert task.cancelled()
    assert torch.cuda.memory_allocated() <= before


def test_cuda_means_the_current_device(path):
    aiotensor.sync.save(model(), path)
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        assert aiotensor.sync.load(path, device="cuda")["embed"].device.index == last
