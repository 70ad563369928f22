"""A fake CUDA whose work completes as late as the ordering rules allow.

Its "device" tensors are CPU tensors. Work that is queued on a stream does not run until something
waits for it, so a missing wait shows up as wrong values.
"""

import threading

import torch


class Stream:
    """A queue of functions, which run in order when something waits for them."""

    def __init__(self, index):
        self.index = index
        self.queue = []
        self.completed = 0
        self._lock = threading.RLock()

    def run_until(self, count):
        with self._lock:
            while self.completed < count:
                work, self.queue[self.completed] = self.queue[self.completed], None
                self.completed += 1
                work()

    def synchronize(self):
        self.run_until(len(self.queue))


class Event:
    """Marks the work that was queued on a stream when the event was created."""

    def __init__(self, stream):
        self._stream, self._count = stream, len(stream.queue)

    def synchronize(self):
        self._stream.run_until(self._count)


class LateCuda:
    """A replacement for `aiotensor.tensors.cuda.calls`, with two GPUs."""

    def __init__(self):
        self.default_streams = [Stream(0), Stream(1)]
        self.side_streams = []
        self.thread = threading.local()  # tests set the current `device` and `stream` here
        self.used_devices = set()
        self.pinned_nbytes = 0
        self.can_pin = True
        self._device_tensors = {}  # (GPU index, tensor) by the address of the tensor's storage

    def mark_on_device(self, tensor, index=0):
        """Treat a CPU tensor as if it were on a GPU, and return it."""
        self._device_tensors[tensor.untyped_storage().data_ptr()] = (index, tensor)
        return tensor

    def index_of(self, tensor):
        index, _ = self._device_tensors.get(tensor.untyped_storage().data_ptr(), (None, None))
        return index

    def is_initialized(self):
        return True

    def device_count(self):
        return 2

    def current_device(self):
        return getattr(self.thread, "device", 0)

    def current_stream(self, index):
        stream = getattr(self.thread, "stream", None)
        return stream if stream and stream.index == index else self.default_streams[index]

    def default_stream(self, index):
        return self.default_streams[index]

    def new_stream(self, index):
        self.used_devices.add(index)
        stream = Stream(index)
        self.side_streams.append(stream)
        return stream

    def allocate_pinned(self, nbytes, index):
        self.used_devices.add(index)
        if not self.can_pin:
            raise RuntimeError("cannot pin")
        self.pinned_nbytes += nbytes
        return torch.empty(nbytes, dtype=torch.uint8)

    def empty(self, shape, dtype, stream):
        """Allocate memory whose previous owner still has a kernel queued that overwrites it."""
        self.used_devices.add(stream.index)
        tensor = self.mark_on_device(torch.empty(shape, dtype=dtype), stream.index)
        stream.queue.append(lambda: tensor.untyped_storage().fill_(0xAB))
        return tensor

    def wait_stream(self, stream, other):
        stream.queue.append(Event(other).synchronize)

    def enqueue(self, stream, work):
        stream.queue.append(work)

    def record_event(self, stream):
        return Event(stream)

    @property
    def has_pending_copies(self):
        return any(stream.completed < len(stream.queue) for stream in self.side_streams)
