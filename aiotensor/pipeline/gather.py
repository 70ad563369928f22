"""A run of a tensor's bytes into a staging buffer, whatever its strides or device."""

from typing import Any

import numpy
import torch

from aiotensor._memory import address_of
from aiotensor.pipeline import tensors
from aiotensor.pipeline.boxes import boxes
from aiotensor.pipeline.places import Place


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory already is its stored form."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def from_tensors(parts: list[tuple[torch.Tensor, int, memoryview]], place: Place) -> None:
    def copies() -> None:
        for tensor, start, buffer in parts:
            _from_tensor(tensor.detach(), start, buffer, place.non_blocking)

    place.run(copies)


def _from_tensor(tensor: torch.Tensor, start: int, buffer: memoryview, non_blocking: bool) -> None:
    if is_plain(tensor):
        run = tensors.as_bytes(tensor)[start : start + len(buffer)]
        tensors.over(buffer).copy_(run, non_blocking=non_blocking)
        return
    width = tensor.element_size()
    for box in boxes(tensor.shape, start // width, (start + len(buffer)) // width):
        part = tensors.as_bits(tensor[box].resolve_conj().resolve_neg())
        destination, buffer = buffer[: part.nbytes], buffer[part.nbytes :]
        if address_of(destination) % width:
            part = tensors.as_bytes(part.contiguous())
        tensors.over(destination, part.dtype).view(part.shape).copy_(part, non_blocking)


def from_array(array: Any, start: int, buffer: memoryview) -> None:
    flat = numpy.frombuffer(buffer, array.dtype.newbyteorder("<"))
    first = start // array.itemsize
    for box in boxes(array.shape, first, first + len(flat)):
        part = array[(*box, ...)]
        numpy.copyto(flat[: part.size].reshape(part.shape), part)
        flat = flat[part.size :]
