"""Builds modules with their parameters on the meta device, for `empty_weights`.

Importing this module installs a hook that torch calls whenever any module registers a parameter.
The hook is global, so it acts only in the thread or task that entered `parameters_on_meta`. It is
never removed, because removing it would disturb other threads that are iterating over the hooks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class _MetaScope:
    """The state of one `with parameters_on_meta()` statement."""

    def __init__(self) -> None:
        self.is_active = True
        """False after the statement. Tasks that were started inside it still see this object."""
        self.replacements = WeakIdKeyDictionary()
        """The meta version of each parameter, so that one registered twice stays tied."""


_scope: ContextVar[_MetaScope | None] = ContextVar("aiotensor_empty_weights", default=None)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Move each parameter to the meta device when a module registers it. Buffers stay real."""
    scope = _MetaScope()
    token = _scope.set(scope)
    try:
        yield
    finally:
        scope.is_active = False
        _scope.reset(token)


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    """The hook: returns the parameter to register instead, or None to keep `parameter`."""
    scope = _scope.get()
    if not scope or not scope.is_active or parameter.is_meta or nn.parameter.is_lazy(parameter):
        return None
    if parameter not in scope.replacements:
        meta = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        meta.__class__ = type(parameter)
        vars(meta).update(vars(parameter))
        scope.replacements[parameter] = meta
    replacement: nn.Parameter = scope.replacements[parameter]
    return replacement


nn.modules.module.register_module_parameter_registration_hook(_move_to_meta)  # type: ignore[arg-type]
