"""The options that choose what a save stores."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy
import torch

from aiotensor.format import tree
from aiotensor.pipeline.selection import Selection, Selector, renamed
from aiotensor.tensors import devices, frameworks, gather, ops
from aiotensor.tensors.options import TensorOptions
from aiotensor.tensors.source import StateSource


def source_for(
    state: Any, selection: Selection, tensor_options: TensorOptions, non_persistent: bool
) -> StateSource:
    flat, select, rename = selection.flat, selection.select, selection.rename
    if isinstance(state, torch.nn.Module):
        state = state_of(state, non_persistent)
    elif non_persistent:
        raise ValueError("non_persistent is about a module's buffers, so pass the module itself")
    if selection.is_flat or tensor_options.transform is not None:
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
        if tensor_options.transform:
            state = _transformed(state, tensor_options)
        state |= extra
    return StateSource(
        state, tensor_options.cuda_context, arrays_are_tensors=tensor_options.framework == "numpy"
    )


def _transformed(state: dict[str, Any], tensor_options: TensorOptions) -> dict[str, Any]:
    where, results = devices.DeviceCache(tensor_options.cuda_context), {}
    firsts: dict[object, Any] = {}

    def transform(name: str, value: Any) -> None:
        result = _on_a_copy(partial(tensor_options.transform, name), value)  # type: ignore[arg-type, misc]
        if not _is_tensor(result):
            raise TypeError(f"transform gave {type(result).__name__} for {name!r}, not a tensor")
        if isinstance(value, torch.Tensor) and isinstance(result, torch.Tensor):
            first = firsts.setdefault(ops.memory_identity(value), result)
            result = first if first is result or ops.equal(first, result) else result
        results[name] = result

    for name, value in state.items():
        if isinstance(value, torch.Tensor) and (problem := ops.why_unsupported(value)):
            raise TypeError(f"{name!r} is {problem}, which cannot be stored")
        device = where.of(value) if isinstance(value, torch.Tensor) else devices.HOST
        device.compute(partial(transform, name, value))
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
    if is_view and gather.is_plain(value) and ops.equal(copy, value):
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


def state_of(module: torch.nn.Module, non_persistent: bool) -> dict[str, Any]:
    state = module.state_dict()
    for name, buffer in module.named_buffers(remove_duplicate=False) if non_persistent else ():
        state.setdefault(name, buffer)
    return state
