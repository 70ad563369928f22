"""Deterministic mode makes torch fill new tensors, which it cannot do for float4 and others."""

import pytest
import torch
from torch import nn

import aiotensor
from tests.support.compare import assert_same
from tests.support.samples import DTYPES, noise


@pytest.fixture
def state():
    """A tensor of every dtype. The test runs in deterministic mode."""
    state = {str(dtype).replace(".", "_"): noise((6, 4), dtype) for dtype in DTYPES}
    torch.use_deterministic_algorithms(True)
    yield state
    torch.use_deterministic_algorithms(False)


def module_with(buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def unchanged(name, tensor):
    return tensor


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"transform": unchanged}])
async def test_load(state, path, options):
    state |= {f"tied_{name}": tensor for name, tensor in state.items()}
    await aiotensor.save(state, path)
    assert_same(await aiotensor.load(path, **options), state)


async def test_saves_of_views(state, path):
    views = {name: tensor.T for name, tensor in state.items()}
    await aiotensor.save(views, path, transform=unchanged)
    assert_same(await aiotensor.load(path), views)
    await (await aiotensor.start_save(views, path)).wait()
    assert_same(await aiotensor.load(path), views)


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"atomic": True}, {"transform": lambda _, tensor: tensor[:6]}]
)
async def test_load_into_and_verify(state, path, options, on_meta):
    if "transform" in options:  # its result is then a view of a larger tensor
        await aiotensor.save({name: noise((9, 4), t.dtype) for name, t in state.items()}, path)
    else:
        await aiotensor.save(state, path)
    module = module_with(
        {
            name: torch.empty_like(t, device="meta") if on_meta else noise(t.shape, t.dtype, seed=1)
            for name, t in state.items()
        }
    )
    await aiotensor.load_into(module, path, **options)
    assert_same(dict(module.state_dict()), state)
    await aiotensor.verify(path, module=module, transform=options.get("transform"))
