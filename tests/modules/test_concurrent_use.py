"""A module that the application goes on using during a call: locks, and offloaded tensors."""

import asyncio
import io
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import aiotensor
from tests.modules import zoo
from tests.modules.zoo import copy_of_state, join_lock_waiters
from tests.support.compare import assert_same
from tests.support.forge import saved


class MeddlingFile(io.BytesIO):
    """Calls `meddle` once, when a read first reaches the middle of the file."""

    def __init__(self, data, meddle):
        super().__init__(data)
        self._middle, self._meddle = len(data) // 2, [meddle]

    def _before_reading(self, nbytes):
        if self._meddle and self.tell() <= self._middle < self.tell() + nbytes:
            self._meddle.pop()()

    def readinto(self, buffer):
        self._before_reading(len(buffer))
        return super().readinto(buffer)

    def read(self, nbytes):
        self._before_reading(nbytes)
        return super().read(nbytes)


def large():
    return nn.Linear(1024, 1024, bias=False)  # 4 MiB, which is one batch


def free(module):
    module.weight.untyped_storage().resize_(0)


def swap_data(module):
    module.weight.data = torch.zeros_like(module.weight)


def replace(module):
    module.weight = nn.Parameter(torch.zeros_like(module.weight))


def shrink(module):
    module.weight.data = torch.empty(0)


MODES = [{}, {"atomic": True}, {"transform": lambda _, tensor: tensor}]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("offload", [free, shrink])
async def test_a_tensor_that_is_offloaded_during_a_load_is_an_error(offload, options, dtype):
    module = large().to(dtype)
    file = MeddlingFile(saved(large()), lambda: offload(module))
    with pytest.raises((aiotensor.SourceChangedError, aiotensor.MismatchError), match="'weight'"):
        await aiotensor.load_into(module, file, **options)


@pytest.mark.parametrize("move", [swap_data, replace])
async def test_values_do_not_go_silently_to_memory_that_the_module_has_left(move):
    source, module = large(), large()
    with pytest.raises(aiotensor.SourceChangedError, match="'weight' was moved or replaced"):
        await aiotensor.load_into(module, MeddlingFile(saved(source), lambda: move(module)))
    file = MeddlingFile(saved(source), lambda: move(module))
    await aiotensor.load_into(module, file, atomic=True)
    assert_same(copy_of_state(module), copy_of_state(source))


async def test_a_tensor_that_is_freed_before_or_during_verify():
    module = large()
    data = saved(module)
    with pytest.raises(aiotensor.SourceChangedError, match="'weight' was freed"):
        await aiotensor.verify(MeddlingFile(data, lambda: free(module)), module=module)
    with pytest.raises(ValueError, match="freed"):
        await aiotensor.load_into(module, io.BytesIO(data))


@pytest.mark.parametrize("new_nbytes", [0, 2 << 20])
async def test_a_tensor_that_is_freed_or_moved_during_a_save(new_nbytes):
    state = {str(number): torch.ones(1 << 18) for number in range(32)}
    storage = state["31"].untyped_storage()

    class OffloadingFile(io.BytesIO):
        def write(self, data):
            if storage.nbytes() == 1 << 20:
                storage.resize_(new_nbytes)
            return super().write(data)

    async with aiotensor.Client(max_inflight_bytes=2 << 20) as client:
        with pytest.raises(aiotensor.SourceChangedError, match="'31'"):
            await aiotensor.save(state, OffloadingFile(), client=client)


class QueueLock:
    """A blocking lock that records how it is waited for."""

    def __init__(self):
        self.lock, self.waits, self.has_waiter = threading.Lock(), [], threading.Event()

    def acquire(self, blocking=True, timeout=-1):
        self.waits.append((blocking, timeout))
        self.has_waiter.set()
        return self.lock.acquire(blocking, timeout)

    def release(self, *_):
        self.lock.release()

    __enter__, __exit__ = acquire, release


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_swap_keeps_its_place_in_the_queue_of_a_blocking_lock(is_cancelled):
    source, module, lock = zoo.linear(), zoo.linear(), QueueLock()
    expected = copy_of_state(module if is_cancelled else source)
    with lock.lock:
        swap = asyncio.create_task(
            aiotensor.load_into(module, io.BytesIO(saved(source)), atomic=True, lock=lock)
        )
        await asyncio.to_thread(lock.has_waiter.wait)
        if is_cancelled:
            swap.cancel()
            await asyncio.wait([swap])  # it ends while the lock is still held
    await asyncio.wait([swap])
    join_lock_waiters()
    assert swap.cancelled() == is_cancelled and not lock.lock.locked()
    assert lock.waits == [(True, -1)]
    assert_same(copy_of_state(module), expected)


async def test_an_error_under_a_blocking_lock_releases_it():
    module, lock = zoo.linear(), threading.Lock()
    module.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await aiotensor.load_into(module, io.BytesIO(saved(module)), atomic=True, lock=lock)
    assert not lock.locked()


@pytest.mark.parametrize("make_lock", [asyncio.Lock, asyncio.Semaphore, asyncio.Condition])
def test_the_blocking_call_refuses_a_lock_of_another_loop(make_lock):
    module = zoo.linear()
    with pytest.raises(TypeError, match=r"pass a threading\.Lock"):
        aiotensor.sync.load_into(module, io.BytesIO(saved(module)), atomic=True, lock=make_lock())


FREES_DURING_COPIES = """
import io, sys, torch, aiotensor

module = torch.nn.Linear(4096, 4096, bias=False)  # freeing 64 MiB unmaps it
storage = module.weight.untyped_storage()
aiotensor.sync.save(module, sys.argv[1], durable=False)
errors = 0
for call, url in [(aiotensor.sync.load_into, sys.argv[1]), (aiotensor.sync.save, io.BytesIO())] * 8:
    storage.resize_(64 << 20)
    try:
        call(module, url, progress=lambda done, total: done and storage.resize_(0))
    except aiotensor.SourceChangedError:
        errors += call is aiotensor.sync.load_into  # a save may have read everything by then
print(errors)
"""


def test_freeing_a_storage_while_other_threads_copy_does_not_crash(path):
    command = [sys.executable, "-c", FREES_DURING_COPIES, str(path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "8\n"), result.stderr
