"""Public helpers for modules. They import torch when called."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def empty_weights() -> AbstractContextManager[None]:
    """Modules built in this block get meta parameters and real buffers, ready for `load_into`.

    Other threads and tasks are not affected.

        with aiotensor.empty_weights():
            model = Model()
    """
    from aiotensor.modules import meta_init

    return meta_init.parameters_on_meta()


def from_burn(module: "torch.nn.Module") -> dict[str, Any]:
    """The options for loading Burn's weights into a module of the same structure.

    await aiotensor.load_into(model, "model.bpk", **aiotensor.from_burn(model))
    """
    from aiotensor.modules import burn

    return burn.options(module, to_burn=False)


def to_burn(module: "torch.nn.Module") -> dict[str, Any]:
    """The options for saving a module in Burn's conventions.

    await aiotensor.save(model, "model.bpk", **aiotensor.to_burn(model))
    """
    from aiotensor.modules import burn

    return burn.options(module, to_burn=True)
