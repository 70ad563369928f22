"""The gather stage of a save: copies a byte range of a tensor into a staging buffer.

Byte ranges count in the stored layout, which is row-major and little-endian, whatever the tensor's
strides or device. A range of a strided tensor is copied as a few rectangular slices, so a tensor
of any size is saved without a contiguous copy of the whole of it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from aiotensor.core.memory import address_of
from aiotensor.tensors import ops
from aiotensor.tensors.devices import Device
from aiotensor.tensors.openmp import single_threaded


class Copy(NamedTuple):
    """Asks for `buffer` to be filled with the bytes of `tensor` from `start` on."""

    tensor: torch.Tensor
    start: int
    buffer: memoryview
    cast: torch.dtype | None = None
    """If set, the bytes are those of the tensor after a cast to this dtype."""


def from_tensors(copies: list[Copy], device: Device) -> None:
    """Make the copies.

    All the tensors are on `device`, and existed before the call first caught up with the caller's
    stream. Blocks until the buffers are filled.
    """

    def copy_all() -> None:
        for copy in copies:
            _from_tensor(copy, device.non_blocking)

    with single_threaded():
        device.run_copies(copy_all, after_caller=not device.has_caught_up)


def _from_tensor(copy: Copy, non_blocking: bool) -> None:
    tensor, start, buffer, cast = copy.tensor.detach(), copy.start, copy.buffer, copy.cast
    if not cast and ops.has_stored_layout(tensor):
        source = ops.as_bytes(tensor)[start : start + len(buffer)]
        ops.from_buffer(buffer).copy_(source, non_blocking=non_blocking)
        return
    dtype = cast or tensor.dtype
    itemsize = dtype.itemsize
    first, stop = start // itemsize, (start + len(buffer)) // itemsize
    for slices in strided_slices(tensor.shape, first, stop):
        source = ops.as_bits(tensor[slices].resolve_conj().resolve_neg().to(dtype))
        destination, buffer = buffer[: source.nbytes], buffer[source.nbytes :]
        if address_of(destination) % itemsize:  # misaligned for elements, so copy bytes
            source = ops.as_bytes(source.contiguous())
        ops.from_buffer(destination, source.dtype).view(source.shape).copy_(source, non_blocking)


def from_array(array: Any, start: int, buffer: memoryview) -> None:
    """Fill `buffer` with the bytes of a NumPy array from `start` on."""
    unfilled = numpy.frombuffer(buffer, array.dtype.newbyteorder("<"))
    first = start // array.itemsize
    for slices in strided_slices(array.shape, first, first + len(unfilled)):
        source = array[(*slices, ...)]  # the ellipsis keeps a 0-d array from becoming a scalar
        numpy.copyto(unfilled[: source.size].reshape(source.shape), source)
        unfilled = unfilled[source.size :]


def strided_slices(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Yield rectangular slices that cover the elements [start, stop), in row-major order.

    A range consists of the end of a first row, some whole rows, and the start of a last row. The
    whole rows are one slice, and each partial row is split in the same way, so there are at most
    two slices per dimension.
    """
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, start_in_row = divmod(start, row_size)
        if start_in_row or stop - start < row_size:
            stop_in_row = min(row_size, stop - row * row_size)
            for inner in strided_slices(shape[1:], start_in_row, stop_in_row):
                yield (slice(row, row + 1), *inner)
            start = row * row_size + stop_in_row
        else:
            stop_row = stop // row_size
            yield (slice(row, stop_row), *(slice(0, length) for length in shape[1:]))
            start = stop_row * row_size
