"""A fake CUDA with several GPUs, whose work completes as late as the ordering rules allow.

Its "device" tensors are CPU tensors with a mark on their storage. Work that is queued on a stream
does not run until something waits for it, so a missing wait shows up as wrong values. As in CUDA,
each thread has a current device, which starts as 0, and a current stream on each device.
"""

import threading
from contextlib import contextmanager

import torch

from aiotensor.tensors import allocation, cuda

_DEADLOCK_SECONDS = 20


class Stream:
    """A queue of work, which runs in order when something waits for it.

    An item is a function, an `Event` to wait for, or a `threading.Event`. The last stands for a
    kernel that runs until the test sets it.
    """

    def __init__(self, index):
        self.index = index
        self.queue = []
        self.completed = 0
        self._lock = threading.RLock()
        self._is_running = False

    def run_until(self, count, *, block=True):
        """Run the first `count` items. Without `block`, return False at a running kernel."""
        while self.completed < count:
            with self._lock:
                if self._is_running or self.completed >= count:  # called by the running item
                    break
                item = self.queue[self.completed]
                if callable(item) or item.is_set():
                    self._complete(item)
                    continue
            if not block:
                return False
            assert item.wait(_DEADLOCK_SECONDS), "a thread is stuck behind a busy stream"
        return True

    def _complete(self, item):
        self._is_running = True
        try:
            if callable(item):
                item()
        finally:
            self._is_running = False
            self.queue[self.completed] = None
            self.completed += 1

    def synchronize(self):
        self.run_until(len(self.queue))


class Event:
    """Marks the work that was queued on a stream when the event was created."""

    def __init__(self, stream):
        self._stream, self._count = stream, len(stream.queue)

    def is_set(self):
        return self._stream.run_until(self._count, block=False)

    def wait(self, _timeout=None):
        return self._stream.run_until(self._count)


class _Selection(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}


class LateCuda:
    """A replacement for `aiotensor.tensors.cuda.calls`."""

    def __init__(self, count=4):
        self.default_streams = [Stream(index) for index in range(count)]
        self.side_streams = []
        self.used_devices = set()
        """The GPUs on which real CUDA would have created a context."""
        self._thread = _Selection()

    def install(self, monkeypatch):
        """Replace aiotensor's CUDA calls, and make `.cuda()` and `.to("cuda")` work."""
        real_to = torch.Tensor.to

        def to(tensor, *args, **kwargs):
            if args and isinstance(args[0], str | torch.device) and "cuda" in str(args[0]):
                index = torch.device(args[0]).index
                # DTensor moves a shard to "cuda" only if it is on no GPU, which it cannot see here.
                return self._move(tensor, self.index_of(tensor) if index is None else index)
            return real_to(tensor, *args, **kwargs)

        monkeypatch.setattr(cuda, "calls", self)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda t, index=None: self._move(t, index))

    def _move(self, tensor, index):
        index = self.current_device() if index is None else index
        if self.index_of(tensor) == index:
            return tensor
        self.current_stream(index).synchronize()
        return self._mark(allocation.clone(tensor), index)

    def _mark(self, tensor, index):
        self.used_devices.add(index)
        tensor.untyped_storage().gpu_index = index
        return tensor

    @property
    def has_pending_copies(self):
        return any(stream.completed < len(stream.queue) for stream in self.side_streams)

    # The methods of `CudaCalls`.

    def index_of(self, tensor):
        return getattr(tensor.untyped_storage(), "gpu_index", None)

    def is_initialized(self):
        return True

    def device_count(self):
        return len(self.default_streams)

    def current_device(self):
        return self._thread.device

    def set_device(self, index):
        self.used_devices.add(index)
        self._thread.device = index

    @contextmanager
    def device(self, index):
        previous = self._thread.device
        self.set_device(index)
        try:
            yield
        finally:
            self._thread.device = previous

    def current_stream(self, index):
        return self._thread.streams.get(index) or self.default_streams[index]

    def set_stream(self, stream):
        self.used_devices.add(stream.index)
        self._thread.streams[stream.index] = stream

    def default_stream(self, index):
        return self.default_streams[index]

    def new_stream(self, index):
        self.used_devices.add(index)
        self.side_streams.append(stream := Stream(index))
        return stream

    def allocate_pinned(self, nbytes, index):
        self.used_devices.add(index)
        return torch.empty(nbytes, dtype=torch.uint8)

    def empty(self, shape, dtype, stream):
        """Allocate memory whose previous owner still has a kernel queued that overwrites it."""
        tensor = self._mark(allocation.empty(shape, dtype, "cpu"), stream.index)
        if stream is self._thread.streams.get(stream.index):
            # What this thread does next is behind that kernel, but it runs at once here.
            stream.synchronize()
            tensor.untyped_storage().fill_(0xAB)
        else:
            stream.queue.append(lambda: tensor.untyped_storage().fill_(0xAB))
        return tensor

    def wait_stream(self, stream, other):
        stream.queue.append(Event(other))

    def enqueue(self, stream, work):
        def run():
            previous = dict(self._thread.streams)
            self.set_stream(stream)
            try:
                with self.device(stream.index):
                    work()
            finally:
                self._thread.streams = previous

        stream.queue.append(run)

    def record_event(self, stream):
        self.used_devices.add(stream.index)
        return Event(stream)

    def has_fired(self, event):
        return event.is_set()

    def synchronize(self, event):
        event.wait()
