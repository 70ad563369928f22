"""Inspects a module: finds its tensors under the names of its state dict, and its load hooks."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from aiotensor.tensors import ops

_EXTRA_STATE = "_extra_state"


@dataclass(eq=False)
class Slot:
    """One parameter or buffer of a module. Tied tensors are one slot with several names."""

    tensor: torch.Tensor
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    """Each (submodule, attribute) that holds the tensor. Replacing the tensor sets all of them."""
    names: list[str] = field(default_factory=list)
    is_persistent: bool = True
    """False if the state dict leaves the tensor out, so that a checkpoint need not have it."""


@dataclass(frozen=True)
class ModuleSlots:
    """Everything in a module that a checkpoint can fill."""

    slots: dict[str, Slot]
    """The slot for each name, in the order of the state dict. Non-persistent slots come last."""
    extra_state: dict[str, nn.Module]
    """Each submodule that defines `get_extra_state`, by the name of that state."""


def find_slots(module: object) -> ModuleSlots:
    """List the parameters, buffers and extra state of a module.

    Names come from `state_dict()`, because hooks may make them differ from the attribute paths.
    Raises `ValueError` if the state dict has a value that is not one of the module's own tensors.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    by_identity: dict[Hashable, Slot] = {}
    attribute_paths, extra_state = [], {}
    for path, owner in module.named_modules(remove_duplicate=False):
        if type(owner).get_extra_state is not nn.Module.get_extra_state:
            extra_state[_join(path, _EXTRA_STATE)] = owner
        for attribute, tensor in _direct_tensors(owner):
            slot = by_identity.setdefault(_identity(tensor), Slot(tensor))
            slot.owners.append((owner, attribute))
            attribute_paths.append((_join(path, attribute), slot))
    slots = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if name in extra_state:
            continue
        if not isinstance(value, torch.Tensor) or _identity(value) not in by_identity:
            raise ValueError(
                f"the module's {name!r} is made by its state_dict and is no parameter or "
                "buffer, so it cannot be filled; use load and load_state_dict"
            )
        slots[name] = by_identity[_identity(value)]
        slots[name].names.append(name)
    # A slot that the state dict did not name is non-persistent, and is named by all of its paths.
    for path, slot in attribute_paths:
        if not slot.names or not slot.is_persistent:
            slot.is_persistent = False
            slot.names.append(path)
            slots[path] = slot
    return ModuleSlots(slots, extra_state)


def _direct_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and buffers of `module` itself, without those of its submodules."""
    return itertools.chain(
        module.named_parameters(recurse=False, remove_duplicate=False),
        module.named_buffers(recurse=False, remove_duplicate=False),
    )


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _identity(tensor: torch.Tensor) -> Hashable:
    """Identify a tensor by its memory. One without ordinary memory, like a `DTensor`, uses id."""
    return id(tensor) if ops.why_unsupported(tensor) else ops.memory_identity(tensor)


def reject_load_hooks(module: nn.Module) -> None:
    """Raise `ValueError` if any submodule has a load pre-hook or its own `_load_from_state_dict`.

    Such hooks need the whole state dict in memory, and `load_into` never builds one. torch's own
    hooks are ignored, because they only adapt the names in checkpoints of old versions.
    """
    for path, owner in module.named_modules():
        # torch wraps a registered hook in an object that keeps it as `hook`.
        hooks = [getattr(hook, "hook", hook) for hook in owner._load_state_dict_pre_hooks.values()]
        for hook in (*hooks, type(owner)._load_from_state_dict):
            defined_in = getattr(hook, "__module__", None) or ""
            if not defined_in.startswith(("torch.nn.", "torch.distributed.")):
                where = f"the submodule {path!r}" if path else "the module"
                name = getattr(hook, "__qualname__", type(hook).__name__)
                raise ValueError(
                    f"{where} has the load hook {name}, which load_into cannot run; "
                    "use load and load_state_dict"
                )


def run_post_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    """Call the hooks that `load_state_dict` calls after loading, children before their parents."""
    keys = nn.modules.module._IncompatibleKeys(missing, unexpected)
    for owner in reversed(list(module.modules())):
        for hook in owner._load_state_dict_post_hooks.values():
            hook(owner, keys)
