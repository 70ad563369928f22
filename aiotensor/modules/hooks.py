"""Knows which code a module runs when it loads a state dict, and runs the parts that stream.

Code that aiotensor does not know may do anything to the values below its module, so that whole
submodule is delegated (see `delegation`). A few of torch's own hooks are on modules as common and
as large as transformer blocks. Their effect is known, so those modules are still streamed.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from aiotensor.modules.slots import ModuleSlots, Submodule, gives_extra_state, takes_extra_state

_WEIGHT_NORM = "_weight_norm_compat_hook"
_SPECTRAL_NORM = "SpectralNormLoadStateDictPreHook"
_KNOWN_PRE_HOOKS = {
    "to_sharded_hook",  # see `fsdp`
    _WEIGHT_NORM,
    "_lazy_load_hook",  # it acts only on lazy parameters, which are delegated anyway
    "ActivationWrapper._pre_load_state_dict_hook",  # see `slots.without_wrappers`
}
# The last two differ from the first only for old checkpoints. `matching` has the rule for those.
_KNOWN_LOADERS = (
    nn.Module._load_from_state_dict,
    nn.modules.batchnorm._NormBase._load_from_state_dict,
    nn.modules.instancenorm._InstanceNorm._load_from_state_dict,
)


def has_custom_loading(submodule: Submodule, stored_names: Container[str]) -> bool:
    """Return whether loading this submodule's own state takes more than copying by name."""
    module = submodule.module
    if getattr(module._load_from_state_dict, "__func__", None) not in _KNOWN_LOADERS:
        return True
    if gives_extra_state(module) != takes_extra_state(module):
        return True
    if not submodule.path and overrides_load_state_dict(module):
        return True
    for name, hook in _pre_hooks(module):
        if name == _SPECTRAL_NORM:  # it converts the old layout, which has the weight itself
            if submodule.prefix + hook.fn.name in stored_names:
                return True
        elif name not in _KNOWN_PRE_HOOKS:
            return True
    return False


def overrides_load_state_dict(module: nn.Module) -> bool:
    return getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict


def mentions(module: nn.Module, texts: Collection[str]) -> bool:
    """Return whether the module's own loading code has a string literal with one of `texts`.

    The code cannot be tried out, because it has side effects, so this is the only sign of which
    names it looks for. The functions that it calls are not searched.
    """
    functions = [hook for name, hook in _pre_hooks(module) if name is None]
    if not _is_torchs(module._load_from_state_dict):
        functions.append(module._load_from_state_dict)
    pending: list[object] = list(functions)
    while pending:
        match pending.pop():
            case str(literal) if " " not in literal:  # not a docstring or a message
                if any(text in literal for text in texts):
                    return True
            case tuple(items) | CodeType(co_consts=items):
                pending += items
            case partial(func=function, args=args, keywords=keywords):
                pending += [function, *args, *keywords.values()]
            case MethodType(__func__=function):
                pending.append(function)
            case FunctionType(__code__=code, __defaults__=defaults):
                pending += [code, defaults]
    return False


def _pre_hooks(module: nn.Module) -> Iterator[tuple[str | None, Any]]:
    """Yield each load pre-hook, after its name if torch defines it."""
    for registered in module._load_state_dict_pre_hooks.values():
        hook = getattr(registered, "hook", registered)  # torch wraps what was registered
        name = None
        if _is_torchs(hook):
            name = getattr(hook, "__qualname__", type(hook).__name__)
            name = name.rpartition("<locals>.")[2].removeprefix("LazyModuleMixin.")
        yield name, hook


def _is_torchs(hook: object) -> bool:
    defined_in = getattr(hook, "__module__", None) or ""
    return defined_in.startswith(("torch.nn.", "torch.distributed."))


def update_old_names(submodule: Submodule, stored: dict[str, Any]) -> None:
    """Run the hook of `weight_norm`, which renames keys and never looks at their values."""
    for name, hook in _pre_hooks(submodule.module):
        if name == _WEIGHT_NORM:
            hook(stored, submodule.prefix, {}, True, [], [], [])


def may_excuse_names(submodules: Collection[Submodule]) -> bool:
    """Return whether a post-hook may take names off the lists of missing and unexpected ones."""
    return not all(
        _is_torchs(hook)
        for submodule in submodules
        for hook in submodule.module._load_state_dict_post_hooks.values()
    )


def call_post_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    """Call the post-hooks of one module, which may change the lists."""
    keys = nn.modules.module._IncompatibleKeys(missing, unexpected)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, keys)


def run_post_hooks(
    found: ModuleSlots,
    delegated: Container[Submodule],
    missing: list[str],
    unexpected: list[str],
) -> tuple[list[str], list[str]]:
    """Call the post-hooks of the streamed submodules, and return the names that they leave.

    As in `load_state_dict`, a module's hooks run after those of its children, and do not see the
    names of the modules that come later.
    """
    if not any(submodule.module._load_state_dict_post_hooks for submodule in found.submodules):
        return missing, unexpected
    own_missing, own_unexpected = _by_owner(found, missing), _by_owner(found, unexpected)
    missing, unexpected = [], []
    parents: list[Submodule] = []
    for submodule in [*found.submodules, None]:
        while parents and not (submodule and parents[-1].contains(submodule)):
            if (finished := parents.pop()) not in delegated:
                call_post_hooks(finished.module, missing, unexpected)
        if submodule:
            parents.append(submodule)
            missing += own_missing[submodule]
            unexpected += own_unexpected[submodule]
    return missing, unexpected


def _by_owner(found: ModuleSlots, names: list[str]) -> dict[Submodule, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[found.owner_of(name)].append(name)
    return groups
