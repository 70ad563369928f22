"""A stand-in for CUDA whose work completes as late as the ordering rules allow.

"Device" tensors are CPU tensors. Nothing queued on a stream runs until something waits for it,
so a missing wait shows as wrong values.
"""

import threading

import torch


class Stream:
    def __init__(self, index):
        self.index = index
        self.queue = []
        self.done = 0
        self._running = threading.RLock()

    def run_until(self, count):
        with self._running:
            while self.done < count:
                work, self.queue[self.done] = self.queue[self.done], None
                self.done += 1
                work()

    def synchronize(self):
        self.run_until(len(self.queue))


class Event:
    def __init__(self, stream):
        self._stream, self._count = stream, len(stream.queue)

    def synchronize(self):
        self._stream.run_until(self._count)


class LateCuda:
    def __init__(self):
        self.defaults = [Stream(0), Stream(1)]
        self.sides = []
        self.thread = threading.local()
        self.touched = set()
        self.pinned_nbytes = 0
        self.can_pin = True
        self._homes = {}

    def put(self, tensor, index=0):
        self._homes[tensor.untyped_storage().data_ptr()] = (index, tensor)
        return tensor

    def index_of(self, tensor):
        return self._homes.get(tensor.untyped_storage().data_ptr(), [None])[0]

    def is_started(self):
        return True

    def device_count(self):
        return 2

    def current_device(self):
        return getattr(self.thread, "device", 0)

    def current_stream(self, index):
        stream = getattr(self.thread, "stream", None)
        return stream if stream and stream.index == index else self.defaults[index]

    def default_stream(self, index):
        return self.defaults[index]

    def new_stream(self, index):
        self.touched.add(index)
        self.sides.append(stream := Stream(index))
        return stream

    def pinned(self, nbytes, index):
        self.touched.add(index)
        if not self.can_pin:
            raise RuntimeError("cannot pin")
        self.pinned_nbytes += nbytes
        return torch.empty(nbytes, dtype=torch.uint8)

    def empty(self, shape, dtype, stream):
        """The memory's last owner still has a kernel queued that writes to it."""
        self.touched.add(stream.index)
        tensor = self.put(torch.empty(shape, dtype=dtype), stream.index)
        stream.queue.append(lambda: tensor.untyped_storage().fill_(0xAB))
        return tensor

    def wait_for(self, stream, other):
        stream.queue.append(Event(other).synchronize)

    def enqueue(self, stream, copies):
        stream.queue.append(copies)

    def record(self, stream):
        return Event(stream)

    @property
    def has_pending_copies(self):
        return any(stream.done < len(stream.queue) for stream in self.sides)
