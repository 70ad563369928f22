"""A module's tensors, under the names that its state dict gives them."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from aiotensor.tensors import ops

_EXTRA_STATE = "_extra_state"


@dataclass(eq=False)
class Slot:
    """One tensor of a module, however many names it has."""

    tensor: torch.Tensor
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    is_persistent: bool = True


@dataclass(frozen=True)
class Survey:
    slots: dict[str, Slot]
    extra_state: dict[str, nn.Module]


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(
        module.named_parameters(recurse=False, remove_duplicate=False),
        module.named_buffers(recurse=False, remove_duplicate=False),
    )


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _identity(tensor: torch.Tensor) -> Hashable:
    is_plain = not ops.why_unsupported(tensor)
    return ops.memory_identity(tensor) if is_plain else id(tensor)


def survey(module: object) -> Survey:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    by_identity: dict[Hashable, Slot] = {}
    paths, extra_state = [], {}
    for path, owner in module.named_modules(remove_duplicate=False):
        if type(owner).get_extra_state is not nn.Module.get_extra_state:
            extra_state[_joined(path, _EXTRA_STATE)] = owner
        for attribute, tensor in _own_tensors(owner):
            slot = by_identity.setdefault(_identity(tensor), Slot(tensor))
            slot.owners.append((owner, attribute))
            paths.append((_joined(path, attribute), slot))
    slots = {}
    for name, value in module.state_dict(keep_vars=True).items():
        if name not in extra_state:
            if not isinstance(value, torch.Tensor) or _identity(value) not in by_identity:
                raise ValueError(
                    f"the module's {name!r} is made by its state_dict and is no parameter or "
                    "buffer, so it cannot be filled; use load and load_state_dict"
                )
            slots[name] = by_identity[_identity(value)]
            slots[name].names.append(name)
    for name, slot in paths:
        if not slot.names or not slot.is_persistent:
            slot.is_persistent = False
            slot.names.append(name)
            slots[name] = slot
    return Survey(slots, extra_state)


def refuse_load_hooks(module: nn.Module) -> None:
    """They need the whole state dict in memory. torch's own only mend names of old versions."""
    for path, owner in module.named_modules():
        hooks = [getattr(hook, "hook", hook) for hook in owner._load_state_dict_pre_hooks.values()]
        for hook in (*hooks, type(owner)._load_from_state_dict):
            origin = getattr(hook, "__module__", None) or ""
            if not origin.startswith(("torch.nn.", "torch.distributed.")):
                name = getattr(hook, "__qualname__", type(hook).__name__)
                raise ValueError(
                    f"{f'the submodule {path!r}' if path else 'the module'} has the load hook "
                    f"{name}, which load_into cannot run; use load and load_state_dict"
                )


def run_post_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    keys = nn.modules.module._IncompatibleKeys(missing, unexpected)
    for owner in reversed(list(module.modules())):
        for hook in owner._load_state_dict_post_hooks.values():
            hook(owner, keys)
