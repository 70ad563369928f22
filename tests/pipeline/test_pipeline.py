"""The pipeline through the public calls: the budget, streams, cancellation and leaked memory."""

import asyncio
import gc
import itertools
import mmap
import weakref
from contextlib import aclosing, nullcontext, suppress
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aiotensor
from aiotensor.tensors import ops
from aiotensor.tensors.gather import strided_slices
from tests.support.compare import assert_same
from tests.support.forge import safetensors_file, saved
from tests.support.samples import MIB, blocks, flipped, model, noise

URL = "test://model"


@pytest.fixture
def staging(monkeypatch):
    """The bytes of staging buffers that are alive: `current` now, and `peak` at most.

    A test must assert that `peak` is above zero. Otherwise it would pass with nothing measured.
    """
    usage = SimpleNamespace(current=0, peak=0)

    def count(nbytes):
        usage.current += nbytes
        usage.peak = max(usage.peak, usage.current)

    class Counted(mmap.mmap):
        def __init__(self, fd, nbytes, **options):
            count(nbytes)
            self.free = weakref.finalize(self, count, -nbytes)

        def madvise(self, advice, *span):
            super().madvise(advice, *span)
            if advice == mmap.MADV_DONTNEED:
                self.free()

    monkeypatch.setattr(mmap, "mmap", Counted)
    return usage


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to the tensors that loads allocate.

    A test must assert that the list is not empty. Otherwise it would pass with nothing measured.
    """
    references, empty = [], ops.empty_on_host

    def record(*args):
        references.append(weakref.ref(tensor := empty(*args)))
        return tensor

    monkeypatch.setattr(ops, "empty_on_host", record)
    return references


def count_alive(references):
    return sum(reference() is not None for reference in references)


def stall_if(condition):
    """Return an awaitable that hangs until it is cancelled, or ends at once if not `condition`."""
    return asyncio.sleep(3600 if condition else 0)


async def until_quiet(store):
    """Wait until the store has seen no new read for 0.1 seconds."""
    count = -1
    while count != len(store.reads):
        count = len(store.reads)
        await asyncio.sleep(0.1)


async def test_reads_are_few_large_and_concurrent(store):
    await aiotensor.save(dict.fromkeys("ab", 1) | blocks(128), URL)
    store.before_read = lambda *_: asyncio.sleep(0.05)
    await aiotensor.load(URL)
    assert len(store.reads) <= 20
    assert store.peak_active >= 4


async def test_a_load_keeps_the_stores_concurrency_however_unevenly_reads_end(store):
    await aiotensor.save(state := blocks(24, 2 * MIB), URL)
    store.concurrency, active = 8, []

    async def first_is_instant(offset, nbytes):
        if nbytes > MIB and offset > MIB:
            await asyncio.sleep(0.05)
            active.append(store.active)

    store.before_read = first_is_instant
    assert_same(await aiotensor.load(URL), state)
    assert active[0] == store.peak_active == 8


async def test_round_trips_overlap_when_many_loads_open(store):
    await aiotensor.save({"w": torch.ones(3)}, URL)
    barrier = asyncio.Barrier(20)
    store.before_read = lambda *_: barrier.wait()
    async with aiotensor.Client() as client:
        await asyncio.gather(*(aiotensor.load(URL, client=client) for _ in range(20)))
    assert store.peak_active == 20


async def test_loads_that_hang_while_opening_do_not_stop_others(store):
    await aiotensor.save({"w": torch.ones(3)}, "test://host/small")
    await aiotensor.save(blocks(1), "test://host/hangs")
    store.before_read = lambda _, nbytes: asyncio.sleep(3600 * (nbytes > 4096))
    async with aiotensor.Client() as client:
        calls = [aiotensor.load("test://host/hangs", client=client) for _ in range(10)]
        hanging = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.05)
        assert list(await aiotensor.load("test://host/small", client=client)) == ["w"]
        hanging.cancel()
        await asyncio.wait([hanging])
        assert hanging.exception()


async def test_concurrent_calls_share_one_budget(store, staging):
    state = {"big": noise((3000, 2000), torch.float32).T} | blocks(8)
    store.before_read = lambda *_: asyncio.sleep(0.002)
    async with aiotensor.Client(max_inflight_bytes=4 * MIB) as client:
        await asyncio.gather(*(aiotensor.save(state, URL, client=client) for _ in range(3)))
        calls = [aiotensor.load(URL, client=client, dtype=d) for d in (None, "float64", None)]
        loaded = await asyncio.gather(*calls, aiotensor.verify(URL, client=client))
    assert_same(loaded[0], state)
    assert store.peak_nbytes <= 4 * MIB + 2 * 4 * 65536  # 4 calls also read heads and indexes
    assert 0 < staging.peak <= 4 * MIB
    assert staging.current == 0


async def test_a_small_load_takes_little_of_a_large_budget(store, staging):
    await aiotensor.save(blocks(1), URL)  # 1 MiB is too small to be read in place, so it is staged
    assert staging.peak <= 2 * MIB
    assert staging.current == 0
    staging.peak = 0  # the save's buffer must not count as proof that the load was measured
    async with aiotensor.Client(max_inflight_bytes=2048 * MIB) as client:
        await aiotensor.load(URL, client=client)
    assert 0 < staging.peak <= 2 * MIB


async def test_a_stalled_load_leaves_room_for_others(store):
    await aiotensor.save(blocks(64), URL)
    await aiotensor.save({"w": torch.ones(3)}, "test://small")
    store.before_read = lambda offset, nbytes: stall_if(nbytes >= MIB)
    async with aiotensor.Client(max_inflight_bytes=8 * MIB) as client:
        stalled = asyncio.create_task(aiotensor.load(URL, client=client))
        await until_quiet(store)
        assert list(await aiotensor.load("test://small", client=client)) == ["w"]
        stalled.cancel()
        await asyncio.wait([stalled])


@pytest.mark.parametrize("state", [blocks(64), model(), {"a": torch.empty(0)}, {}])
async def test_streamed_tensors_can_all_be_kept(store, state):
    await aiotensor.save(state, URL)
    async with (
        aiotensor.Client(max_inflight_bytes=2 * MIB) as client,
        aiotensor.open(URL, client=client) as checkpoint,
    ):
        kept = {name: tensor async for name, tensor in checkpoint.stream()}
    assert_same(kept, state)


async def test_a_stream_is_in_file_order_however_reads_finish(store):
    state = blocks(6, 3 * MIB)
    await aiotensor.save(state | {"tie": state["block.1"]}, URL)
    store.before_read = lambda offset, _: asyncio.sleep(0.1 - offset / 200e6)
    async with aiotensor.open(URL) as checkpoint:
        streamed = {name: t async for name, t in checkpoint.stream(select=["tie", "block.[1-4]"])}
    assert list(streamed) == ["block.1", "tie", "block.2", "block.3", "block.4"]
    assert streamed["tie"] is streamed["block.1"]


async def test_a_slow_consumer_holds_back_the_stream_but_not_the_client(store, allocated):
    await aiotensor.save(blocks(64), URL)
    async with (
        aiotensor.Client(max_inflight_bytes=8 * MIB) as client,
        aiotensor.open(URL, client=client) as checkpoint,
        aclosing(checkpoint.stream()) as stream,
    ):
        for _ in range(20):
            await anext(stream)
        await until_quiet(store)
        assert store.read_nbytes < 25 * MIB
        assert len(allocated) >= 20
        assert count_alive(allocated) <= 5
        assert_same(await aiotensor.load(URL, client=client), blocks(64))


async def test_closing_the_checkpoint_stops_its_streams_and_gets(store):
    await aiotensor.save(blocks(40), URL)
    store.before_read = lambda offset, nbytes: stall_if(nbytes >= MIB and offset > MIB)
    async with aiotensor.open(URL) as checkpoint:
        stream = checkpoint.stream()
        await anext(stream)
        getting = asyncio.create_task(checkpoint.get("block.30"))
        await until_quiet(store)
    assert (store.active, store.opened) == (0, 0)
    for interrupted in (getting, anext(stream)):
        with pytest.raises(ValueError, match="closed"):
            await interrupted


async def test_cancelling_at_every_step_leaves_nothing_behind(store):
    await aiotensor.save(model(), URL)
    async with aiotensor.Client(max_inflight_bytes=4 * MIB) as client:
        for steps in itertools.count(0, 3):
            task = asyncio.create_task(aiotensor.load(URL, client=client))
            for _ in range(steps):
                await asyncio.sleep(0.0001)
            if task.done():
                break
            while not task.done():
                task.cancel()
                await asyncio.sleep(0)
            assert task.cancelled()
            assert asyncio.all_tasks() == {asyncio.current_task()}
            assert (store.active, store.opened) == (0, 0)
        assert_same(task.result(), model())
        assert client._resources.budget._semaphore.taken == 0


async def test_a_timeout_around_a_load(store):
    await aiotensor.save(model(), URL)
    store.before_read = lambda _, nbytes: stall_if(nbytes > MIB)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.1):
            await aiotensor.load(URL)
    assert not asyncio.current_task().cancelling()


async def consume(url):
    async with aiotensor.open(url) as checkpoint:
        async for _ in checkpoint.stream():
            del _


@pytest.mark.parametrize("fault", ["damage", "driver", "cancel"])
@pytest.mark.parametrize("call", [aiotensor.load, consume])
async def test_a_kept_exception_holds_no_tensor(store, allocated, call, fault):
    await aiotensor.save(model(), URL)
    task = asyncio.current_task()

    async def fail(offset, nbytes):
        if offset > 9 * MIB and nbytes > 100_000 and fault != "damage":
            await asyncio.sleep(0.05)
            if fault == "driver":
                raise ZeroDivisionError
            task.cancel()
            await asyncio.sleep(3600)

    store.before_read = fail
    if fault == "damage":
        store.objects[URL] = flipped(store.objects[URL], 11 * MIB)
    errors = (aiotensor.IntegrityError, ZeroDivisionError, asyncio.CancelledError)
    with pytest.raises(errors) as kept:
        await call(URL)
    while task.uncancel():
        pass
    gc.collect()
    assert kept.value and allocated
    assert count_alive(allocated) == 0


@pytest.mark.parametrize("nbytes", [2 * MIB, 20 * MIB])
@pytest.mark.parametrize("store_kind", ["file", "http"])
async def test_damage_found_on_a_reading_thread_holds_no_tensor(
    path, web, allocated, nbytes, store_kind
):
    web.files["/model"] = flipped(saved(blocks(1, nbytes)), MIB)
    path.write_bytes(web.files["/model"])
    with pytest.raises(aiotensor.IntegrityError) as kept:
        await aiotensor.load(path if store_kind == "file" else f"{web.url}/model")
    gc.collect()
    assert kept.value and allocated
    assert count_alive(allocated) == 0


async def test_a_kept_http_error_holds_no_tensor(web, http_options, allocated):
    web.files["/model"] = saved(model())
    web.handler = lambda r: r.serve(headers={"ETag": '"other"'} if r.is_data else None)
    with pytest.raises(aiotensor.SourceChangedError) as kept:
        await aiotensor.load(f"{web.url}/model", storage_options=http_options)
    gc.collect()
    assert kept.value and allocated
    assert count_alive(allocated) == 0


async def test_the_result_is_all_that_holds_its_tensors(store, allocated):
    await aiotensor.save(model(), URL)
    gc.disable()
    try:
        async with aiotensor.Client() as client:
            await aiotensor.load(URL, client=client)
            await asyncio.sleep(0.05)
            assert allocated
            assert count_alive(allocated) == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("url", [URL, "test://model.safetensors"])
@pytest.mark.parametrize("bumps_version", [True, False])
async def test_a_tensor_changed_during_a_save(store, url, bumps_version):
    state = blocks(40)

    async def change(number):
        for tensor in state.values():
            (tensor if bumps_version else tensor.data).add_(1)

    store.before_chunk = change
    if bumps_version or url != URL:
        with pytest.raises(aiotensor.SourceChangedError, match="changed while"):
            await aiotensor.save(state, url)
        assert not store.objects
    else:  # a write through `.data` goes undetected, but the checksums still match the file
        await aiotensor.save(state, url)
        assert len((await aiotensor.verify(url)).checked) == 40


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_strided_slices_cover_exactly_the_range(shape, data):
    numbers = torch.arange(torch.Size(shape).numel()).view(shape)
    start = data.draw(st.integers(0, numbers.numel()))
    stop = data.draw(st.integers(start, numbers.numel()))
    parts = [numbers[index].flatten().tolist() for index in strided_slices(shape, start, stop)]
    assert list(itertools.chain(*parts)) == list(range(start, stop))
    assert len(parts) <= max(1, 2 * len(shape))


async def test_a_drivers_transient_errors_are_retried_and_resumed(store):
    await aiotensor.save(model(), URL)
    faults = [ConnectionResetError(), aiotensor.TransportError("busy", retryable=True)]

    async def fail(offset, nbytes):
        with suppress(IndexError):
            raise faults.pop()

    store.before_read = fail
    assert_same(await aiotensor.load(URL), model())
    assert not faults


async def test_a_cancelled_stream_is_not_mistaken_for_a_finished_one(store):
    await aiotensor.save(blocks(2), URL)
    async with aiotensor.open(URL) as checkpoint:
        store.before_read = lambda *_: asyncio.sleep(3600)
        stream = checkpoint.stream()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.05)
        with pytest.raises(ValueError, match="cancellation"):
            await anext(stream)


async def test_a_stream_that_is_dropped_stops_and_one_that_is_kept_holds_nothing(store, allocated):
    await aiotensor.save(blocks(40), URL)
    store.before_read = lambda offset, nbytes: stall_if(nbytes >= MIB and offset > MIB)
    async with aiotensor.open(URL) as checkpoint:
        async for _ in checkpoint.stream():
            del _
            break
        await until_quiet(store)
        assert not store.active
        allocated_by_first = len(allocated)
        kept = checkpoint.stream()
        await anext(kept)
        assert 0 < allocated_by_first < len(allocated)
    gc.collect()
    assert kept and allocated
    assert count_alive(allocated) == 0


async def test_a_huge_size_claimed_by_a_store_is_refused(store):
    header = {"w": {"dtype": "U8", "shape": [1 << 50], "data_offsets": [0, 1 << 50]}}
    file = safetensors_file(header)

    async def read_into(buffer, *, offset):
        buffer[:] = file.ljust(len(buffer))

    store.open = lambda url: nullcontext(
        SimpleNamespace(size=len(file) + (1 << 50), read_into=read_into)
    )
    with pytest.raises(aiotensor.LimitError):
        await aiotensor.load(URL)
