"""Models whose own code changes what their state dict has, or how it is loaded."""

import pytest
import torch
from torch import nn

import aiotensor
from tests.modules.zoo import copy_of_state, linear, torch_file
from tests.support.compare import assert_same


class Forwarding(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(linear(), linear())

    def state_dict(self, **options):
        return self.net.state_dict(**options)

    def load_state_dict(self, state, strict=True):
        self.net.load_state_dict(state, strict)


class Copying(Forwarding):
    def load_state_dict(self, state, strict=True):
        own = self.state_dict()
        if strict and own.keys() != state.keys():
            raise KeyError("other names")
        for name in own.keys() & state.keys():
            own[name].copy_(state[name])


@pytest.mark.parametrize("build", [Forwarding, Copying])
async def test_a_load_state_dict_that_returns_nothing_does_not_hide_wrong_names(build):
    state, module = build().state_dict(), build()
    assert (await aiotensor.load_into(module, torch_file(state))).loaded == list(state)
    assert_same(copy_of_state(module), dict(state))
    prefixed = {f"model.{name}": tensor for name, tensor in state.items()}
    with pytest.raises(aiotensor.MismatchError, match="root='model'"):
        await aiotensor.load_into(module, torch_file(prefixed))
    with pytest.warns(aiotensor.AiotensorWarning, match="loaded nothing"):
        report = await aiotensor.load_into(module, torch_file(prefixed), strict=False)
    assert report == aiotensor.LoadReport([], list(state), list(prefixed))


async def test_a_name_missing_from_one_of_several_inner_loads():
    class Agent(nn.ModuleDict):
        def state_dict(self, **options):
            return {f"{name}_state": child.state_dict() for name, child in self.items()}

        def load_state_dict(self, state, strict=True):
            self.actor.load_state_dict(state["actor_state"], strict)
            return self.critic.load_state_dict(state["critic_state"], strict)

    module = Agent({"actor": linear(), "critic": linear()})
    state = module.state_dict()
    del state["actor_state"]["bias"]
    with pytest.raises(aiotensor.MismatchError) as raised:
        await aiotensor.load_into(module, torch_file(state))
    assert raised.value.missing == ["actor.bias"]


class Adapted(nn.Sequential):
    """Saves only its second layer."""

    def state_dict(self, **options):
        state = super().state_dict(**options)
        return {name: tensor for name, tensor in state.items() if name.startswith("1.")}


class LenientAdapted(Adapted):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict=False)


@pytest.mark.parametrize("build", [Adapted, LenientAdapted])
async def test_a_parameter_that_the_state_dict_leaves_out_is_optional_but_must_fit(build):
    state, module = build(linear(), linear()).state_dict(), build(linear(), linear())
    report = await aiotensor.load_into(module, torch_file(state))
    assert report == aiotensor.LoadReport(["1.weight", "1.bias"], [], [])
    state["0.weight"] = torch.ones(2, 2)
    with pytest.raises(aiotensor.MismatchError, match=r"0\.weight.*shape"):
        await aiotensor.load_into(module, torch_file(state), strict=False)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


async def test_a_nested_state_dict_gives_its_versions():
    source = nn.Sequential(Versioned(3, 3))
    for state, rename in [
        ({"0": source[0].state_dict()}, None),
        ({"model": source.state_dict()}, lambda name: name.removeprefix("model.")),
    ]:
        module = nn.Sequential(Versioned(3, 3))
        await aiotensor.load_into(module, torch_file(state), rename=rename)
        assert_same(copy_of_state(module), copy_of_state(source))


async def test_tied_tensors_that_differ_under_names_that_a_hook_converts():
    def rename(module, state, *_):
        state["0.weight"] = state.pop("0.kernel")

    module = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    module[1].weight = module[0].weight
    module.register_load_state_dict_pre_hook(rename)
    state = {"0.kernel": torch.ones(3, 3), "1.weight": torch.ones(3, 3)}
    await aiotensor.load_into(module, torch_file(state))
    state["0.kernel"] += 1
    with pytest.warns(aiotensor.AiotensorWarning, match="ties '0.weight' to '1.weight'"):
        await aiotensor.load_into(module, torch_file(state))


async def test_a_state_dict_method_without_arguments():
    class Bare(nn.Linear):
        def state_dict(self):
            return super().state_dict()

    source = Bare(3, 3)
    for module in Bare(3, 3), Bare(3, 3, device="meta"):
        await aiotensor.load_into(module, torch_file(source.state_dict()))
        assert_same(copy_of_state(module), copy_of_state(source))
        await aiotensor.verify(torch_file(source.state_dict()), module=module)
