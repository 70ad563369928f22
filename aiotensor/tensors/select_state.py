"""Applies the options that choose what a save stores: `select`, `rename`, `transform` and `flat`.

Any of these options flattens the state to `{flat name: tensor}`, and keeps only tensors and a
module's extra state. `flat` gives extra state no special treatment, so only the tensors inside it
are kept. Everything here runs in a worker, and the caller's tensors are never changed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy
import torch

from aiotensor.core.warnings import list_names, warn
from aiotensor.format import tree
from aiotensor.format.manifest import Skipped
from aiotensor.pipeline.selection import Selection, Selector, apply_rename
from aiotensor.pipeline.skipped import narrowed, warn_of, warn_of_dropped_values
from aiotensor.tensors import allocation, devices, frameworks, ops, quantized
from aiotensor.tensors.openmp import single_threaded
from aiotensor.tensors.options import CudaContext, TensorOptions
from aiotensor.tensors.source import StateSource

# How far to look for tensors in an object. An arbitrary object can lead to the whole heap.
_SEARCH_DEPTH = 4


def source_for(
    state: Any, selection: Selection, tensor_options: TensorOptions, non_persistent: bool
) -> StateSource:
    """Return the source for saving `state`, which is a module or a tree."""
    is_module_state = isinstance(state, torch.nn.Module) or _has_state_dict(state)
    if isinstance(state, torch.nn.Module):
        state = _module_state(state, non_persistent)
    elif non_persistent:
        raise ValueError("non_persistent is about a module's buffers, so pass the module itself")
    if selection.is_flat or tensor_options.transform is not None:
        state = _selected_state(state, selection, tensor_options)
    source = StateSource(
        state,
        tensor_options.cuda_context,
        arrays_are_tensors=tensor_options.framework == "numpy",
        dtype=tensor_options.dtype,
    )
    if is_module_state:
        _warn_of_meta_tensors(source)
    return source


def _has_state_dict(state: object) -> bool:
    """Return whether `state`, or one of its values, is what a module's `state_dict` returned."""
    values = state.values() if isinstance(state, dict) else ()
    return any(isinstance(v, dict) and hasattr(v, "_metadata") for v in (state, *values))


def _warn_of_meta_tensors(source: StateSource) -> None:
    if names := [n for n, leaf in tree.leaves(source.tree) if getattr(leaf, "is_meta", False)]:
        warn(
            f"saved {list_names(names)} without data, from the meta device, so load_into will "
            "find them missing; if the module is offloaded, bring its weights back before saving"
        )


def _module_state(module: torch.nn.Module, non_persistent: bool) -> dict[str, Any]:
    state = module.state_dict()
    if non_persistent:
        for name, buffer in module.named_buffers(remove_duplicate=False):
            state.setdefault(name, buffer)
    return state


def _selected_state(
    state: Any, selection: Selection, tensor_options: TensorOptions
) -> dict[str, Any]:
    """Flatten, select, rename and transform. Extra state is only selected and renamed."""
    extra_state = {}
    if isinstance(state, Mapping) and not selection.flat:
        extra_state = {
            key: state[key] for key in state if str(key).rpartition(".")[2] == "_extra_state"
        }
    if extra_state:
        state = {key: value for key, value in state.items() if key not in extra_state}
    tensors, others = _flat_tensors(state)
    is_selected = Selector(selection.select, tensors | extra_state)
    holders = [name for name, value in others.items() if _holds_tensors(value)]
    advice = "put their state dicts or their tensors in the state instead"
    warn_of(narrowed([Skipped("the tensors inside", advice, holders)], is_selected.would_select))
    if not selection.flat and selection.select is None:
        warn_of_dropped_values(list(others), "transform" if tensor_options.transform else "rename")

    def select_and_rename(values: dict[str, Any]) -> dict[str, Any]:
        selected = {name: value for name, value in values.items() if is_selected(name)}
        return apply_rename(selected, selection.rename)

    tensors, extra_state = select_and_rename(tensors), select_and_rename(extra_state)
    if tensor_options.transform:
        tensors = _transform_all(tensors, tensor_options.transform, tensor_options.cuda_context)
    return tensors | extra_state


def _flat_tensors(state: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tensors of a tree and all its other values, both by flat name."""
    tensors: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, value in _leaves(state):
        if not _is_tensor(value):
            others[name] = value
        elif tensors.setdefault(name, value) is not value:
            raise ValueError(f"several tensors have the flat name {name!r}")
    return tensors, others


def _leaves(state: object) -> Iterator[tuple[str, Any]]:
    for name, leaf in tree.leaves(state):
        # `tree.leaves` descends into dicts, but not into other mappings.
        for key, value in _leaves(dict(leaf)) if isinstance(leaf, Mapping) else [("", leaf)]:
            yield ".".join(filter(None, (name, key))), value


def _holds_tensors(value: object) -> bool:
    """Return True for a module, an optimizer, or an object with these or tensors inside it."""
    level = [value]
    for _ in range(_SEARCH_DEPTH + 1):
        if any(
            _is_tensor(v) or isinstance(v, torch.nn.Module | torch.optim.Optimizer) for v in level
        ):
            return True
        level = list({id(member): member for v in level for member in _members(v)}.values())
        if not level:
            break
    return False


def _members(value: object) -> Iterable[object]:
    """Return a container's items, or an object's attributes."""
    if value is None or isinstance(value, int | float | str | bytes | type | ModuleType):
        return ()
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    slots = (
        getattr(value, name, None)
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    )
    return [*getattr(value, "__dict__", {}).values(), *slots]


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | numpy.ndarray) or frameworks.is_paddle(value)


def _transform_all(
    tensors: dict[str, Any], transform: Callable[[str, Any], Any], cuda_context: CudaContext
) -> dict[str, Any]:
    """Transform every tensor. Tied tensors stay tied if their results are equal."""
    device_cache = devices.DeviceCache(cuda_context)
    results: dict[str, Any] = {}
    first_results: dict[object, Any] = {}  # by the memory identity of the input

    def transform_one(name: str, value: Any) -> None:
        result = _transform_a_copy(partial(transform, name), value)
        if not _is_tensor(result):
            raise TypeError(f"transform gave {type(result).__name__} for {name!r}, not a tensor")
        if isinstance(value, torch.Tensor) and isinstance(result, torch.Tensor):
            first = first_results.setdefault(ops.memory_identity(value), result)
            if first is not result and ops.bitwise_equal(first, result):
                result = first
        results[name] = result

    for name, value in tensors.items():
        device = devices.HOST
        if isinstance(value, torch.Tensor):
            if quantized.is_quantized(value):
                raise TypeError(f"{name!r} is a quantized weight, which transform cannot apply to")
            if problem := ops.why_unsupported(value):
                raise TypeError(f"{name!r} is {problem}, which cannot be stored")
            device = device_cache.device_of(value)
        cuda_context.run(transform_one, name, value, gpu=device.gpu)
    return results


def _transform_a_copy(transform: Callable[[Any], Any], value: Any) -> Any:
    """Call `transform` on a copy of `value`, because a transform may work in place.

    If the transform only takes a view, such as a transpose, this function returns the same view of
    the original. The copy is then freed, instead of being held until the save ends.
    """
    if not isinstance(value, torch.Tensor):
        result = transform(value.clone() if frameworks.is_paddle(value) else value.copy())
        return numpy.asarray(result) if isinstance(result, numpy.generic) else result
    with single_threaded():
        copy = allocation.clone(value)
    result = transform(copy)
    is_view = (
        isinstance(result, torch.Tensor)
        and result.untyped_storage() is copy.untyped_storage()
        and result.dtype == value.dtype
        and not (result.is_conj() or result.is_neg())
    )
    if is_view and ops.has_stored_layout(value) and ops.bitwise_equal(copy, value):
        offset = value.storage_offset() + result.storage_offset()
        return value.detach().as_strided(result.shape, result.stride(), offset)
    return result
