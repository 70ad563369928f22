"""Undoes a module's own loading code, so that an atomic `load_into` can fail after running it.

A snapshot has each module's attributes, the contents of the dicts, lists and sets among them, and a
CPU copy of every tensor that is an attribute, a parameter or a buffer. Changes to anything else,
such as a global or the inside of another object, are not undone.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from aiotensor.modules import dtensor
from aiotensor.modules.slots import direct_tensors, is_plain_tensor
from aiotensor.tensors import devices, ops


class Snapshot:
    """The state of some modules. Of two `add` calls for the same module, the first counts."""

    def __init__(self, device_cache: devices.DeviceCache) -> None:
        self._devices = device_cache
        self._seen: dict[int, object] = {}  # holds each object, which keeps its id unique
        self._undo_steps: list[Callable[[], None]] = []

    def add(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self._add_attributes(module)
            for _, tensor in direct_tensors(module):
                self._add_tensor(tensor)

    def restore(self) -> None:
        for undo in reversed(self._undo_steps):
            undo()

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _add_attributes(self, owner: object) -> None:
        attributes = vars(owner)
        if not self._is_new(attributes):
            return
        for value in (attributes, *attributes.values()):
            if isinstance(value, dict | list | set):
                self._undo_steps.append(partial(_refill, value, value.copy()))
            elif isinstance(value, torch.Tensor):
                self._add_tensor(value)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if not self._is_new(tensor):
            return
        self._add_attributes(tensor)
        if nn.parameter.is_lazy(tensor):
            self._undo_steps.append(partial(_make_lazy, tensor, type(tensor), tensor.data))
        elif is_plain_tensor(tensor) and not tensor.is_meta:
            self._devices.device_of(dtensor.local_tensor(tensor)).compute(
                partial(self._add_values, tensor)
            )
        # The attributes of a wrapper subclass are its inner tensors, so those are covered.
        elif tensor.layout != torch.strided or tensor.is_quantized:
            self._undo_steps.append(partial(_copy_back, tensor, tensor.detach().clone()))

    def _add_values(self, tensor: torch.Tensor) -> None:
        memory = ops.writable_alias(dtensor.local_tensor(tensor))
        values = ops.empty_on_host(tuple(memory.shape), memory.dtype)
        ops.copy(values, memory)
        undo = partial(_put_back, tensor, memory, values)
        self._undo_steps.append(partial(self._devices.device_of(memory).compute, undo))


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    else:
        container.clear()
        container.update(contents)


def _make_lazy(tensor: torch.Tensor, kind: type[torch.Tensor], data: torch.Tensor) -> None:
    tensor.data = data
    tensor.__class__ = kind


def _copy_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(values)


def _put_back(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    """Restore the values, and then the memory and shape, which observers change with `resize_`."""
    if not ops.bitwise_equal(memory, values):
        ops.copy(memory, values)
    if not dtensor.is_dtensor(tensor) and not (
        tensor.shape == memory.shape and tensor.is_set_to(memory)
    ):
        tensor.data = memory
