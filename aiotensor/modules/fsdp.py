"""Sees through FSDP2's unsharding, so that a load fills the shards that FSDP2 keeps.

During a forward, FSDP2 replaces a module's sharded parameters with whole temporary ones, and it may
leave those in place afterwards. It undoes that in a hook, which runs before `state_dict` and
`load_state_dict`. A hot swap cannot let that hook run while it inspects the module: it would free
the parameters of a running forward, and make this rank's next all-gather differ from the others'.
So the module is inspected through a copy without the hooks, and is resharded only at the commit.

FSDP2 has no public way to reach the sharded parameters of an unsharded module, so they are found
through its hook.
"""

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import nn


class ShardedView:
    """The parameters and the state dict that a module has when it is sharded.

    Nothing here changes the module. Without FSDP2, they are simply the module's own.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._sharded: dict[tuple[int, str], torch.Tensor] = {}
        for hook in _resharding_hooks(module):
            for parameter in _parameter_group(hook).fsdp_params:
                info = parameter._module_info
                owners = [info.module, *info.shared_modules]
                attributes = [info.param_name, *info.shared_param_names]
                for owner, attribute in zip(owners, attributes, strict=True):
                    self._sharded[id(owner), attribute] = parameter.sharded_param

    def tensor(self, owner: nn.Module, attribute: str, current: torch.Tensor) -> torch.Tensor:
        """Return the sharded form of `current`, which is an attribute of the submodule `owner`."""
        return self._sharded.get((id(owner), attribute), current)

    def state_dict(self) -> dict[str, Any]:
        """Return what `state_dict(keep_vars=True)` would."""
        module = self._sharded_copy(self._module) if self._sharded else self._module
        # An override need not take the argument, because `load_state_dict` never calls it.
        parameters = inspect.signature(module.state_dict).parameters.values()
        if any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters):
            return module.state_dict(keep_vars=True)
        return module.state_dict()

    def _sharded_copy(self, module: Any) -> Any:
        """Return a shallow copy with the sharded parameters, or `module` if it has none."""
        if module is None:
            return None
        children = {name: self._sharded_copy(child) for name, child in module._modules.items()}
        parameters = dict(module._parameters.items())
        if not any((id(module), name) in self._sharded for name in parameters) and all(
            children[name] is child for name, child in module._modules.items()
        ):
            return module
        copy = object.__new__(type(module))
        hooks = module._state_dict_pre_hooks.items()
        vars(copy).update(
            vars(module),
            _modules=children,
            _parameters={name: self.tensor(module, name, p) for name, p in parameters.items()},
            _state_dict_pre_hooks=OrderedDict((k, hook) for k, hook in hooks if not _is_fsdp(hook)),
        )
        return copy


def reshard(module: nn.Module) -> None:
    """Drop the unsharded parameters, so that the next forward gathers them from the shards."""
    for hook in _resharding_hooks(module):
        _discard_prefetch(_parameter_group(hook))
        hook()


def _discard_prefetch(group: Any) -> None:
    """Drop an all-gather that no forward has used yet, because it has the old weights.

    `wait_for_unshard` would not do: it cannot write to the buffers of a forward in inference mode.
    """
    if (prefetch := group._all_gather_result) is not None:
        for pending in (prefetch.all_gather_event, prefetch.all_gather_work):
            if pending is not None:
                pending.wait()
        group._all_gather_result = None


def _parameter_group(hook: Any) -> Any:
    return inspect.getclosurevars(hook).nonlocals["self"]


def _resharding_hooks(module: nn.Module) -> set[Any]:
    """Return one hook for each group of parameters. FSDP2 adds it before it first unshards them."""
    hooks = (hook for owner in module.modules() for hook in owner._state_dict_pre_hooks.values())
    return set(filter(_is_fsdp, hooks))


def _is_fsdp(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard.")
