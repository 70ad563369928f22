"""Inspects a module: finds its submodules and tensors, under the names of its state dict."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from aiotensor.modules import dtensor, fsdp
from aiotensor.tensors import ops

EXTRA_STATE = "_extra_state"
# torch's wrapper for activation checkpointing leaves this level out of the state dict's names.
_WRAPPER_LEVEL = "_checkpoint_wrapped_module."


@dataclass(frozen=True, eq=False, slots=True)
class Submodule:
    """One place in the tree of modules. A module that is used twice has two places."""

    module: nn.Module
    path: str
    prefix: str
    """What the names of its tensors start with in the state dict."""
    number: int
    """Its position in the order in which `load_state_dict` visits modules."""

    def contains(self, other: "Submodule") -> bool:
        return not self.path or f"{other.path}.".startswith(f"{self.path}.")


@dataclass(eq=False)
class Slot:
    """One parameter or buffer of a module. Tied tensors are one slot with several names."""

    tensor: torch.Tensor
    is_plain: bool
    """True if the tensor, or this rank's shard of it, is memory that bytes can be copied into."""
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    """Each (submodule, attribute) that holds the tensor. Replacing the tensor sets all of them."""
    names: list[str] = field(default_factory=list)
    is_persistent: bool = True
    """False if the state dict leaves the tensor out, so that a checkpoint need not have it."""

    def install(self, tensor: torch.Tensor) -> None:
        """Put `tensor` in the module, in every place where the slot's tensor was."""
        for owner, attribute in self.owners:
            setattr(owner, attribute, tensor)

    def current_tensors(self) -> list[object]:
        """Return what each owner holds now, which the application may have replaced."""
        return [getattr(owner, attribute, None) for owner, attribute in self.owners]


@dataclass(frozen=True)
class ModuleSlots:
    """Everything in a module that a checkpoint can fill."""

    submodules: list[Submodule]
    """The module itself and then all below it, parents before their children."""
    slots: dict[str, Slot]
    """The slot for each name, in the order of the state dict. Non-persistent slots come last."""
    extra_state: dict[str, nn.Module]
    """Each submodule that gives or takes extra state, by the name of that state."""
    derived: dict[str, object]
    """The values of the state dict that the module's code makes, such as quantization scales."""

    def __contains__(self, name: str) -> bool:
        return name in self.slots or name in self.extra_state or name in self.derived

    @cached_property
    def by_prefix(self) -> dict[str, Submodule]:
        return {submodule.prefix: submodule for submodule in self.submodules}

    def owner_of(self, name: str) -> Submodule:
        """Return the deepest submodule whose prefix `name` starts with."""
        owner, name = self.by_prefix[""], without_wrappers(name)
        end = name.find(".") + 1
        while end and name[:end] in self.by_prefix:
            owner, end = self.by_prefix[name[:end]], name.find(".", end) + 1
        return owner

    def is_below_removed_submodule(self, name: str) -> bool:
        """Return whether `name` belongs to a submodule that has been set to None."""
        owner = self.owner_of(name)
        child, dot, _ = name.removeprefix(owner.prefix).partition(".")
        children = owner.module._modules
        return bool(dot) and child in children and children[child] is None


def find_slots(module: object) -> ModuleSlots:
    """List the submodules, parameters, buffers and other state of a module.

    Names come from `state_dict()`, because hooks may make them differ from the attribute paths.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    view = fsdp.ShardedView(module)
    state = view.state_dict()  # this comes first, because a module's code may repack its tensors
    by_identity: dict[Hashable, Slot] = {}
    by_id: dict[int, Slot] = {}  # a quicker way to the slot, for a value that is the tensor itself
    submodules: list[Submodule] = []
    attribute_paths, extra_state = [], {}
    for path, owner in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        submodules.append(Submodule(owner, path, without_wrappers(prefix), len(submodules)))
        if gives_extra_state(owner) or takes_extra_state(owner):
            extra_state[without_wrappers(prefix) + EXTRA_STATE] = owner
        for attribute, current in direct_tensors(owner):
            tensor = view.tensor(owner, attribute, current)
            identity = _identity(tensor)
            if identity not in by_identity:
                has_memory = not isinstance(identity, int)
                is_plain = not _is_lazy_view(tensor) if has_memory else is_plain_tensor(tensor)
                by_identity[identity] = Slot(tensor, is_plain)
            by_id[id(tensor)] = place = by_identity[identity]
            place.owners.append((owner, attribute))
            attribute_paths.append((prefix + attribute, place))
    slots, derived = {}, {}
    for name, value in state.items():
        if name in extra_state:
            continue
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and (slot := by_id.get(id(value)) or by_identity.get(_identity(value))):
            slots[name] = slot
            slot.names.append(name)
        else:
            derived[name] = value
    # A slot that the state dict did not name is non-persistent, and is named by all of its paths.
    for path, slot in attribute_paths:
        if derived and without_wrappers(path) in derived:  # the state dict has a cast of it
            path = without_wrappers(path)
        elif slot.names and slot.is_persistent:
            continue
        else:
            slot.is_persistent = False
        slot.names.append(path)
        slots[path] = slot
    return ModuleSlots(submodules, slots, extra_state, derived)


def without_wrappers(name: str) -> str:
    """Turn an attribute path into the name that the state dict has for it."""
    return name.replace(_WRAPPER_LEVEL, "")


def gives_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def direct_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and buffers of `module` itself, without those of its submodules."""
    return itertools.chain(
        module.named_parameters(recurse=False, remove_duplicate=False),
        module.named_buffers(recurse=False, remove_duplicate=False),
    )


def is_plain_tensor(value: object) -> bool:
    """Return whether `value` is a dense tensor with ordinary memory, or a `DTensor` of one.

    A lazy parameter, a sparse or quantized tensor and a wrapper subclass are not plain.
    """
    if not isinstance(value, torch.Tensor):
        return False
    local = dtensor.local_tensor(value)
    return ops.why_unsupported(local) is None and not _is_lazy_view(local)


def _is_lazy_view(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _identity(tensor: torch.Tensor) -> Hashable:
    """Identify a tensor by its memory. One without ordinary memory, like a `DTensor`, uses id."""
    return id(tensor) if ops.why_unsupported(tensor) else ops.memory_identity(tensor)
