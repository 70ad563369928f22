"""Simulated and real GPUs behind one interface, so that one test runs on both.

A test that is parametrized with `KINDS` runs once on `late_cuda`, and once, marked `cuda`, on the
machine's GPUs. It selects devices and streams through `cuda.calls`, and moves tensors with
`.cuda()`. It should work on the `last` GPU, so that work which strays to GPU 0 is noticed.
"""

import threading
from contextlib import contextmanager

import pytest
import torch

from aiotensor.tensors import cuda
from tests.support.late_cuda import LateCuda, Stream

KINDS = ["simulated", pytest.param("real", marks=pytest.mark.cuda)]


class SimulatedGpus:
    def __init__(self, monkeypatch):
        self.fake = LateCuda()
        self.fake.install(monkeypatch)
        self.last = self.fake.device_count() - 1
        self._streams = list(self.fake.default_streams)

    def use_new_stream(self):
        """Give this thread a current stream that is not the default one."""
        self._streams.append(stream := Stream(self.fake.current_device()))
        self.fake.set_stream(stream)

    def later(self, work):
        """Queue `work` on the current stream. It runs only after a while."""
        self.fake.current_stream(self.fake.current_device()).queue.append(work)

    @contextmanager
    def busy(self):
        """Keep the current stream busy. Yields a function that says whether it still is."""
        self.later(ended := threading.Event())
        try:
            yield lambda: not ended.is_set()
        finally:
            ended.set()

    def peek(self, tensor):
        """Return what `tensor` holds now, on the CPU, without waiting for any stream."""
        return tensor.detach().clone()

    def synchronize(self):
        for stream in self._streams:
            stream.synchronize()

    def used(self):
        """Return the GPUs on which this process has a context."""
        return self.fake.used_devices

    def close(self):
        assert not self.fake.has_pending_copies


class RealGpus:
    _CYCLES_PER_SECOND = 2_000_000_000

    def __init__(self):
        self.last = torch.cuda.device_count() - 1

    def use_new_stream(self):
        torch.cuda.synchronize()
        # The high priority keeps it out of the pool that side streams come from.
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def later(self, work):
        torch.cuda._sleep(self._CYCLES_PER_SECOND // 10)
        work()

    @contextmanager
    def busy(self):
        torch.cuda._sleep(3 * self._CYCLES_PER_SECOND)
        # An event behind the kernel could hold up other streams that share its hardware queue.
        stream = torch.cuda.current_stream()
        yield lambda: not stream.query()

    def peek(self, tensor):
        if not tensor.is_cuda:
            return tensor.detach().clone()
        with torch.cuda.stream(torch.cuda.Stream(tensor.device)):
            return tensor.detach().cpu()

    def synchronize(self):
        torch.cuda.synchronize(self.last)

    def used(self):
        return set(filter(torch._C._cuda_hasPrimaryContext, range(self.last + 1)))

    def close(self):
        self.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream(self.last))
        torch.cuda.set_device(0)


def start_gpus(kind, monkeypatch):
    return RealGpus() if kind == "real" else SimulatedGpus(monkeypatch)


def spy(monkeypatch, name):
    """Record the arguments of each call to a method of `cuda.calls`, in the returned list."""
    calls, method = [], getattr(cuda.calls, name)

    def record(*args):
        calls.append(args)
        return method(*args)

    monkeypatch.setattr(cuda.calls, name, record)
    return calls
