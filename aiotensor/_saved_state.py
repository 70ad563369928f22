"""The options that choose what a save stores."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy
import torch

from aiotensor._catalog import Selector, renamed
from aiotensor._options import Rename, Select
from aiotensor.format import tree
from aiotensor.modules.survey import state_of
from aiotensor.pipeline import frameworks, gather, places, tensors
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
        keys = state if isinstance(state, Mapping) and not flat else ()
        extra = {key: state[key] for key in keys if str(key).rpartition(".")[2] == "_extra_state"}
        named = _flat_tensors(
            {k: v for k, v in state.items() if k not in extra} if extra else state
        )
        is_selected = Selector(select, named | extra)
        state, extra = (
            renamed({n: some[n] for n in filter(is_selected, some)}, rename)
            for some in (named, extra)
        )
        if delivery.transform:
            state = _transformed(state, delivery)
        state |= extra
    return State(state, delivery.caller, arrays_are_tensors=delivery.framework == "numpy")


def _transformed(state: dict[str, Any], delivery: Delivery) -> dict[str, Any]:
    where, results = places.Places(delivery.caller), {}
    firsts: dict[object, Any] = {}

    def transform(name: str, value: Any) -> None:
        result = _on_a_copy(partial(delivery.transform, name), value)  # type: ignore[arg-type, misc]
        if not _is_tensor(result):
            raise TypeError(f"transform gave {type(result).__name__} for {name!r}, not a tensor")
        if isinstance(value, torch.Tensor) and isinstance(result, torch.Tensor):
            first = firsts.setdefault(tensors.memory_identity(value), result)
            result = first if first is result or tensors.equal(first, result) else result
        results[name] = result

    for name, value in state.items():
        if isinstance(value, torch.Tensor) and (problem := tensors.why_not_plain(value)):
            raise TypeError(f"{name!r} is {problem}, which cannot be stored")
        place = where.of(value) if isinstance(value, torch.Tensor) else places.HOST
        place.compute(partial(transform, name, value))
    return results


def _on_a_copy(transform: Callable[[Any], Any], value: Any) -> Any:
    """A transform may work in place. One that only takes a view leaves no copy to be held."""
    if not isinstance(value, torch.Tensor):
        result = transform(value.clone() if frameworks.is_paddle(value) else value.copy())
        return numpy.asarray(result) if isinstance(result, numpy.generic) else result
    copy = value.detach().clone()
    result = transform(copy)
    is_view = (
        isinstance(result, torch.Tensor)
        and result.untyped_storage() is copy.untyped_storage()
        and (result.dtype, result.is_conj(), result.is_neg()) == (value.dtype, False, False)
    )
    if is_view and gather.is_plain(value) and tensors.equal(copy, value):
        offset = value.storage_offset() + result.storage_offset()
        return value.detach().as_strided(result.shape, result.stride(), offset)
    return result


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
