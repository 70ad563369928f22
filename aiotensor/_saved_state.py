"""The options that choose what a save stores."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy
import torch

from aiotensor._catalog import Selector, renamed
from aiotensor._options import Rename, Select
from aiotensor.format import tree
from aiotensor.modules.survey import state_of
from aiotensor.pipeline import frameworks, places
from aiotensor.pipeline.delivery import Delivery
from aiotensor.pipeline.state import State


def take(
    state: Any, delivery: Delivery, non_persistent: bool, flat: bool, select: Select, rename: Rename
) -> State:
    if isinstance(state, torch.nn.Module):
        state = state_of(state, non_persistent)
    elif non_persistent:
        raise ValueError("non_persistent is about a module's buffers, so pass the module itself")
    if flat or any(option is not None for option in (select, rename, delivery.transform)):
        named = _flat_tensors(state)
        is_selected = Selector(select, named)
        state = renamed({name: named[name] for name in filter(is_selected, named)}, rename)
    if transform := delivery.transform:
        where = places.Places(delivery.caller)
        for name, value in state.items():
            place = where.of(value) if isinstance(value, torch.Tensor) else places.HOST
            place.compute(partial(_transform, state, name, transform))
    return State(state, delivery.caller, arrays_are_tensors=delivery.framework == "numpy")


def _transform(state: dict[str, Any], name: str, transform: Any) -> None:
    with torch.no_grad():
        state[name] = transform(name, state[name])
    if not _is_tensor(state[name]):
        raise TypeError(f"transform gave {type(state[name]).__name__} for {name!r}, not a tensor")


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | numpy.ndarray) or frameworks.is_paddle(value)


def _flat_tensors(state: object) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, leaf in tree.leaves(state):
        inner = _flat_tensors(dict(leaf)) if isinstance(leaf, Mapping) else {"": leaf}
        for key, value in inner.items():
            path = ".".join(filter(None, (name, key)))
            if _is_tensor(value) and named.setdefault(path, value) is not value:
                raise ValueError(f"several tensors have the flat name {path!r}")
    return named
