"""A run of a tensor's bytes into a staging buffer, whatever its strides or device.

A run of elements of a row-major tensor, as a few rectangular parts of it.

This is how a batch reaches a strided tensor of any size without a whole copy of it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy
import torch

from aiotensor.core.memory import address_of
from aiotensor.tensors import ops
from aiotensor.tensors.devices import Device


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory already is its stored form."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def from_tensors(parts: list[tuple[torch.Tensor, int, memoryview]], device: Device) -> None:
    def copies() -> None:
        for tensor, start, buffer in parts:
            _from_tensor(tensor.detach(), start, buffer, device.non_blocking)

    device.run(copies)


def _from_tensor(tensor: torch.Tensor, start: int, buffer: memoryview, non_blocking: bool) -> None:
    if is_plain(tensor):
        run = ops.as_bytes(tensor)[start : start + len(buffer)]
        ops.over(buffer).copy_(run, non_blocking=non_blocking)
        return
    width = tensor.element_size()
    for box in strided_slices(tensor.shape, start // width, (start + len(buffer)) // width):
        part = ops.as_bits(tensor[box].resolve_conj().resolve_neg())
        destination, buffer = buffer[: part.nbytes], buffer[part.nbytes :]
        if address_of(destination) % width:
            part = ops.as_bytes(part.contiguous())
        ops.over(destination, part.dtype).view(part.shape).copy_(part, non_blocking)


def from_array(array: Any, start: int, buffer: memoryview) -> None:
    flat = numpy.frombuffer(buffer, array.dtype.newbyteorder("<"))
    first = start // array.itemsize
    for box in strided_slices(array.shape, first, first + len(flat)):
        part = array[(*box, ...)]
        numpy.copyto(flat[: part.size].reshape(part.shape), part)
        flat = flat[part.size :]


Box: TypeAlias = tuple[slice, ...]


def strided_slices(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """At most two boxes a dimension, which in order cover the elements [start, stop)."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:
            end = min(row, stop - index * row)
            for inner in strided_slices(shape[1:], within, end):
                yield (slice(index, index + 1), *inner)
            start = index * row + end
        else:
            yield (slice(index, stop // row), *(slice(0, length) for length in shape[1:]))
            start = stop // row * row
