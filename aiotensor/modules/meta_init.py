"""Building a module with its parameters on the meta device.

torch's registration hook is global, so it is installed once and acts only in the context that
asked for it. Removing it would disturb other threads as they go through the hooks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary


class _Block:
    def __init__(self) -> None:
        self.is_open = True  # tasks that were started in it outlive it
        self.emptied = WeakIdKeyDictionary()


_block: ContextVar[_Block | None] = ContextVar("aiotensor_empty_weights", default=None)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    token = _block.set(block := _Block())
    try:
        yield
    finally:
        block.is_open = False
        _block.reset(token)


def _empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    block = _block.get()
    if not block or not block.is_open or parameter.is_meta or nn.parameter.is_lazy(parameter):
        return None
    if parameter not in block.emptied:  # one that is registered twice stays tied
        empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        empty.__class__ = type(parameter)
        vars(empty).update(vars(parameter))
        block.emptied[parameter] = empty
    replacement: nn.Parameter = block.emptied[parameter]
    return replacement


nn.modules.module.register_module_parameter_registration_hook(_empty)  # type: ignore[arg-type]
