"""`load_into` agrees with `load_state_dict`, over random models made from a zoo of layers."""

import io
import random

import pytest
import torch
from torch import nn

import aiotensor
from tests.modules.zoo import ZOO, copy_of_state, torch_file
from tests.support.compare import assert_same
from tests.support.forge import saved

pytestmark = pytest.mark.filterwarnings("ignore:load_into loaded nothing")


def random_layout(rng, depth=0):
    """Return the name of a layer, or a list of layouts."""
    if depth == 2 or (depth and rng.random() < 0.6):
        return rng.choice(list(ZOO))
    return [random_layout(rng, depth + 1) for _ in range(rng.randint(1, 4))]


def build(layout, side, seed):
    def build_part(part):
        return ZOO[part][side]() if isinstance(part, str) else nn.ModuleList(map(build_part, part))

    torch.manual_seed(seed)
    return build_part(layout)


def spoil(state, rng):
    """Give a state dict some of the flaws that real files have."""
    tensors = [name for name, value in state.items() if isinstance(value, torch.Tensor)]
    if rng.random() < 0.3:
        del state._metadata
    if tensors and rng.random() < 0.3:
        parent, dot, _ = rng.choice(tensors).rpartition(".")
        state[f"{parent}{dot}stray"] = torch.ones(2)
    if biases := [name for name in tensors if name.endswith("bias") and rng.random() < 0.05]:
        state[biases[0]] = torch.ones(7)
    for name in list(state):
        if rng.random() < (0.5 if name.endswith("num_batches_tracked") else 0.04):
            del state[name]


def distinct(names):
    return sorted({name.replace("_checkpoint_wrapped_module.", "") for name in names})


def missing_by_our_rules(keys, module, state):
    """One name of a tied tensor is enough. torch also asks for a name that no module has."""
    live = module.state_dict(keep_vars=True)
    given = {id(live[name]) for name in state if name in live}
    return [
        name for name in distinct(keys.missing_keys) if name in live and id(live[name]) not in given
    ]


async def check_agreement(layout, rng, seed):
    state = build(layout, 0, seed).state_dict()
    if rng:
        spoil(state, rng)
    atomic = seed % 2 == 0
    file = torch_file(state) if seed % 4 < 2 else io.BytesIO(saved(state))
    reference, module, strict_module = (build(layout, 1, seed + 1) for _ in range(3))
    before = copy_of_state(module)
    try:
        keys = reference.load_state_dict(state, strict=False)
    except RuntimeError:
        with pytest.raises(aiotensor.MismatchError):
            await aiotensor.load_into(module, file, strict=False, atomic=True)
        assert_same(copy_of_state(module), before)
        return
    report = await aiotensor.load_into(module, file, strict=False, atomic=atomic)
    assert_same(copy_of_state(module), copy_of_state(reference))
    missing = missing_by_our_rules(keys, reference, state)
    assert distinct(report.missing) == missing
    assert distinct(report.unexpected) == distinct(keys.unexpected_keys)
    assert not set(report.loaded) & set(missing)
    if missing or keys.unexpected_keys:
        with pytest.raises(aiotensor.MismatchError) as raised:
            await aiotensor.load_into(strict_module, file, atomic=True)
        assert not getattr(raised.value, "changed", [])
        assert_same(copy_of_state(strict_module), before)
    else:
        await aiotensor.load_into(strict_module, file, atomic=not atomic)
        assert_same(copy_of_state(strict_module), copy_of_state(reference))


@pytest.mark.parametrize("layer", ZOO)
async def test_each_layer_alone_and_nested(layer):
    await check_agreement(layer, None, seed=0)
    await check_agreement([[layer]], None, seed=3)


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
async def test_random_models_and_flawed_checkpoints(first_seed):
    for seed in range(first_seed, first_seed + 40):
        rng = random.Random(seed)
        layout = random_layout(rng)
        try:
            await check_agreement(layout, rng, seed)
        except BaseException as error:
            error.add_note(f"seed {seed}: {layout}")
            raise
