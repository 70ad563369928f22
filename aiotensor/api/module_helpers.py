"""Public helpers for `torch.nn.Module`. They import torch only when they are called."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def empty_weights() -> AbstractContextManager[None]:
    """Build modules without allocating their parameters, ready for `load_into`.

    Parameters that are registered inside the `with` block go to the meta device before they are
    initialized. Buffers are computed as usual. Other threads and tasks are not affected. Code that
    needs a parameter's values fails inside the block.

    Returns:
        A context manager.

    Example:
        aiotensor.sync.save(torch.nn.Linear(8, 4), "model.aiot")
        with aiotensor.empty_weights():
            model = torch.nn.Linear(8, 4)
        aiotensor.sync.load_into(model, "model.aiot")
    """
    from aiotensor.modules import meta_init

    return meta_init.parameters_on_meta()


def from_burn(module: torch.nn.Module) -> dict[str, Any]:
    """Return the options that load weights in Burn's conventions into a torch module.

    Burn stores the weight of a `Linear` layer transposed, and calls the weight and the bias of a
    normalization layer `gamma` and `beta`.

    Args:
        module: The module to be filled. It must have the same structure as the Burn model.

    Returns:
        The `rename` and `transform` options for `load_into`.

    Raises:
        ValueError: The module has a parametrized `Linear` layer, which Burn cannot express.

    Example:
        model = torch.nn.Linear(8, 4)
        await aiotensor.save(model, "model.bpk", **aiotensor.to_burn(model))
        await aiotensor.load_into(model, "model.bpk", **aiotensor.from_burn(model))
    """
    from aiotensor.modules import burn

    return burn.options(module, to_burn=False)


def to_burn(module: torch.nn.Module) -> dict[str, Any]:
    """Return the options that save a torch module in Burn's conventions.

    They transpose the weights of `Linear` layers, rename the weight and the bias of normalization
    layers to `gamma` and `beta`, and leave out `num_batches_tracked`.

    Args:
        module: The module to be saved.

    Returns:
        The `select`, `rename` and `transform` options for `save`.

    Raises:
        ValueError: The module has a parametrized `Linear` layer, which Burn cannot express.

    Example:
        model = torch.nn.Linear(8, 4)
        await aiotensor.save(model, "model.bpk", **aiotensor.to_burn(model))
    """
    from aiotensor.modules import burn

    return burn.options(module, to_burn=True)
